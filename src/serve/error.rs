//! Failures as clients see them, with the status that each has in either protocol.

use axum::http::StatusCode;
use tonic::Code;

use crate::{Error, ModelError};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ErrorKind {
    Invalid,
    TooLong,
    TooLarge,
    TooSlow,
    /// A Messages request asks the server to keep its history.
    ThreadUnsupported,
    Unauthenticated,
    Forbidden,
    NotFound,
    WrongMethod,
    Busy,
    Cancelled,
    FailedPrecondition,
    Exhausted,
    Unavailable,
    Internal,
}

impl ErrorKind {
    /// The `code` of an HTTP error, which is also a label in the metrics.
    pub fn name(self) -> &'static str {
        self.describe().0
    }

    pub fn http_status(self) -> StatusCode {
        self.describe().1
    }

    pub fn grpc_code(self) -> Code {
        self.describe().2
    }

    fn describe(self) -> (&'static str, StatusCode, Code) {
        match self {
            Self::Invalid => (
                "invalid_request",
                StatusCode::BAD_REQUEST,
                Code::InvalidArgument,
            ),
            Self::TooLong => (
                "context_length_exceeded",
                StatusCode::BAD_REQUEST,
                Code::InvalidArgument,
            ),
            Self::TooLarge => (
                "request_too_large",
                StatusCode::PAYLOAD_TOO_LARGE,
                Code::OutOfRange,
            ),
            Self::TooSlow => (
                "request_timeout",
                StatusCode::REQUEST_TIMEOUT,
                Code::DeadlineExceeded,
            ),
            Self::Unauthenticated => (
                "invalid_api_key",
                StatusCode::UNAUTHORIZED,
                Code::Unauthenticated,
            ),
            Self::ThreadUnsupported => (
                "thread_unsupported_request",
                StatusCode::BAD_REQUEST,
                Code::InvalidArgument,
            ),
            Self::Forbidden => ("forbidden", StatusCode::FORBIDDEN, Code::PermissionDenied),
            Self::NotFound => ("not_found", StatusCode::NOT_FOUND, Code::NotFound),
            Self::WrongMethod => (
                "method_not_allowed",
                StatusCode::METHOD_NOT_ALLOWED,
                Code::Unimplemented,
            ),
            Self::Busy => ("busy", StatusCode::CONFLICT, Code::Aborted),
            Self::Cancelled => (
                "cancelled",
                StatusCode::SERVICE_UNAVAILABLE,
                Code::Cancelled,
            ),
            Self::FailedPrecondition => (
                "failed_precondition",
                StatusCode::INTERNAL_SERVER_ERROR,
                Code::FailedPrecondition,
            ),
            Self::Exhausted => (
                "rate_limit_exceeded",
                StatusCode::TOO_MANY_REQUESTS,
                Code::ResourceExhausted,
            ),
            Self::Unavailable => (
                "unavailable",
                StatusCode::SERVICE_UNAVAILABLE,
                Code::Unavailable,
            ),
            Self::Internal => (
                "internal_error",
                StatusCode::INTERNAL_SERVER_ERROR,
                Code::Internal,
            ),
        }
    }
}

#[derive(Debug, Clone)]
pub(super) struct ApiError {
    pub kind: ErrorKind,
    pub message: String,
}

impl ApiError {
    pub fn new(kind: ErrorKind, message: impl ToString) -> Self {
        // It may quote the request, and gRPC sends it in a header.
        let mut message = message.to_string();
        message.truncate(message.floor_char_boundary(600));
        Self { kind, message }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }
}

impl From<Error> for ApiError {
    fn from(failure: Error) -> Self {
        let kind = match &failure {
            Error::Busy => ErrorKind::Busy,
            Error::Closed | Error::UnknownSession(_) => ErrorKind::NotFound,
            Error::TooManySessions { .. }
            | Error::HistoryBudget { .. }
            | Error::GrammarBudget { .. }
            | Error::Model(ModelError::Memory(_)) => ErrorKind::Exhausted,
            Error::ShutDown
            | Error::Draining
            | Error::Restarted
            | Error::Model(ModelError::DeviceFailed(_)) => ErrorKind::Unavailable,
            Error::Cancelled => ErrorKind::Cancelled,
            // Gateways and agent frameworks know this failure by OpenAI's words for it.
            Error::ContextOverflow { limit, .. }
            | Error::KvOverflow { limit, .. }
            | Error::SessionLimit { limit, .. } => {
                let message =
                    format!("This model's maximum context length is {limit} tokens: {failure}");
                return Self::new(ErrorKind::TooLong, message);
            }
            Error::EmptyPrompt
            | Error::UnknownToken { .. }
            | Error::InvalidValue { .. }
            | Error::Text(_)
            | Error::Constraint(_) => ErrorKind::Invalid,
            // The file's path is left out, as clients should not learn it.
            Error::Storage { cause, .. } => return Self::new(ErrorKind::FailedPrecondition, cause),
            _ => ErrorKind::Internal,
        };
        Self::new(kind, failure)
    }
}

impl From<ApiError> for tonic::Status {
    fn from(error: ApiError) -> Self {
        Self::new(error.kind.grpc_code(), error.message)
    }
}
