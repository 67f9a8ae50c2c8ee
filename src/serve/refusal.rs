//! Failures as clients see them, with the status that each has in either protocol.

use axum::http::StatusCode;
use tonic::Code;

use crate::{Error, ModelError};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Invalid,
    TooLong,
    TooLarge,
    TooSlow,
    Unauthenticated,
    Forbidden,
    NotFound,
    WrongMethod,
    Busy,
    Cancelled,
    Unfit,
    Exhausted,
    Unavailable,
    Internal,
}

impl Kind {
    /// The name is the `code` of an HTTP error, and a label in the metrics.
    pub fn describe(self) -> (&'static str, StatusCode, Code) {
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
            Self::Unfit => (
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
pub(super) struct Refusal {
    pub kind: Kind,
    pub message: String,
}

impl Refusal {
    pub fn new(kind: Kind, message: impl ToString) -> Self {
        // It may quote the request, and gRPC sends it in a header.
        let mut message = message.to_string();
        message.truncate(message.floor_char_boundary(600));
        Self { kind, message }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(Kind::Invalid, message)
    }
}

impl From<Error> for Refusal {
    fn from(failure: Error) -> Self {
        let kind = match &failure {
            Error::Busy => Kind::Busy,
            Error::Closed | Error::UnknownSession(_) => Kind::NotFound,
            Error::TooManySessions { .. }
            | Error::HistoryBudget { .. }
            | Error::GrammarBudget { .. }
            | Error::Model(ModelError::Memory(_)) => Kind::Exhausted,
            Error::ShutDown
            | Error::Draining
            | Error::Restarted
            | Error::Model(ModelError::DeviceFailed(_)) => Kind::Unavailable,
            Error::Cancelled => Kind::Cancelled,
            Error::ContextOverflow { .. }
            | Error::KvOverflow { .. }
            | Error::SessionLimit { .. } => Kind::TooLong,
            Error::EmptyPrompt
            | Error::UnknownToken { .. }
            | Error::InvalidValue { .. }
            | Error::Text(_)
            | Error::Constraint(_) => Kind::Invalid,
            // The path is the server's own business.
            Error::Storage { cause, .. } => return Self::new(Kind::Unfit, cause),
            _ => Kind::Internal,
        };
        Self::new(kind, failure)
    }
}

impl From<Refusal> for tonic::Status {
    fn from(refusal: Refusal) -> Self {
        Self::new(refusal.kind.describe().2, refusal.message)
    }
}
