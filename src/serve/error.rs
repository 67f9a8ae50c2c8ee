//! Failures as clients see them, with the status that each has in either protocol.

use std::time::Duration;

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
    /// When to try again, if that is known to be later than in a second.
    pub retry_after: Option<Duration>,
}

impl ApiError {
    pub fn new(kind: ErrorKind, message: impl ToString) -> Self {
        // It may quote the request, and gRPC sends it in a header.
        let mut message = message.to_string();
        message.truncate(message.floor_char_boundary(600));
        Self {
            kind,
            message,
            retry_after: None,
        }
    }

    /// The value of `Retry-After`, for a failure that passes.
    pub fn retry_after_seconds(&self) -> Option<u64> {
        let seconds = self
            .retry_after
            .map_or(1, |time| time.as_secs_f64().ceil() as u64);
        matches!(self.kind, ErrorKind::Exhausted | ErrorKind::Unavailable).then_some(seconds.max(1))
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }
}

impl From<Error> for ApiError {
    fn from(failure: Error) -> Self {
        let kind = match &failure {
            Error::Busy => ErrorKind::Busy,
            Error::Closed | Error::UnknownSession(_) | Error::UnknownTenant(_) => {
                ErrorKind::NotFound
            }
            Error::TenantLimit { retry_after, .. } => {
                return Self {
                    retry_after: Some(*retry_after),
                    ..Self::new(ErrorKind::Exhausted, &failure)
                };
            }
            Error::TooManySessions { .. }
            | Error::HistoryBudget { .. }
            | Error::GrammarBudget { .. }
            | Error::Model(ModelError::Memory(_)) => ErrorKind::Exhausted,
            Error::ShutDown
            | Error::Draining
            | Error::TenantDraining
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
            | Error::Image(_)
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
        let mut status = Self::new(error.kind.grpc_code(), &error.message);
        if let Some(seconds) = error.retry_after_seconds() {
            status.metadata_mut().insert("retry-after", seconds.into());
        }
        status
    }
}
