//! Authentication with API keys and admin keys.

use axum::http::{HeaderMap, header};

use super::{ApiError, ErrorKind, ServerState, Settings};
use crate::Runtime;

/// The token of an `Authorization` header.
pub(super) fn bearer(headers: &HeaderMap) -> Option<&[u8]> {
    let (scheme, token) = headers
        .get(header::AUTHORIZATION)?
        .as_bytes()
        .split_at_checked("Bearer ".len())?;
    scheme
        .eq_ignore_ascii_case(b"Bearer ")
        .then(|| token.trim_ascii())
}

fn refusal(wanted: &str) -> ApiError {
    ApiError::new(
        ErrorKind::Unauthenticated,
        format!("the key is missing or wrong; send {wanted} as `Authorization: Bearer KEY`"),
    )
}

/// It compares hashes, which takes constant time.
fn check(key: &str, flag: &str, given: Option<&[u8]>) -> Result<(), ApiError> {
    match given.map(blake3::hash) == Some(blake3::hash(key.as_bytes())) {
        true => Ok(()),
        false => Err(refusal(&format!("the server's {flag}"))),
    }
}

impl ServerState {
    /// The runtime's handle for the tenant that has this key.
    pub fn authenticate_client(&self, key: Option<&[u8]>) -> Result<Runtime, ApiError> {
        match self.settings.tenants_file {
            Some(_) => key
                .and_then(|key| self.tenant_keys.find(key))
                .ok_or_else(|| refusal("your tenant's key")),
            None => self
                .settings
                .check_api_key(key)
                .map(|()| self.operator.clone()),
        }
    }
}

impl Settings {
    pub(super) fn check(&self) -> Result<(), String> {
        let exposed = [self.http, self.grpc]
            .into_iter()
            .find(|address| !address.ip().is_loopback());
        if let Some(address) = exposed.filter(|_| !self.has_keys() && !self.allow_unauthenticated) {
            return Err(format!(
                "{address} can be reached from other machines; give --api-key or --tenants, or --allow-unauthenticated"
            ));
        }
        if self.otlp_endpoint.is_some() && !cfg!(feature = "otel") {
            return Err("--otlp-endpoint needs a build with the `otel` feature".into());
        }
        if self.header_timeout.is_zero() || self.idle_timeout.is_zero() {
            return Err("--header-timeout and --idle-timeout must be above 0".into());
        }
        let mut keys = self.api_key.iter().chain(&self.admin_key);
        if keys.any(|key| key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(
                "a key must be one or more visible ASCII characters, with no space or line ending"
                    .into(),
            );
        }
        if self.api_key.is_some() && self.api_key == self.admin_key {
            return Err("the admin key is the API key; give admin calls a key of their own".into());
        }
        Ok(())
    }

    /// Whether clients must send a key.
    pub(super) fn has_keys(&self) -> bool {
        self.api_key.is_some() || self.tenants_file.is_some()
    }

    fn check_api_key(&self, given: Option<&[u8]>) -> Result<(), ApiError> {
        self.api_key
            .as_ref()
            .map_or(Ok(()), |key| check(key, "--api-key", given))
    }

    pub(super) fn authenticate_admin(&self, given: Option<&[u8]>) -> Result<(), ApiError> {
        let cause = match &self.admin_key {
            Some(key) => return check(key, "--admin-key", given),
            None if self.tenants_file.is_some() => {
                "with tenants, admin calls and metrics are off until the server is started with --admin-key"
            }
            None if self.grpc.ip().is_loopback() => return self.check_api_key(given),
            None => "admin calls are off on this address; start the server with --admin-key",
        };
        Err(ApiError::new(ErrorKind::Forbidden, cause))
    }

    /// Metrics name every tenant, so with tenants they are for the admin alone.
    pub(super) fn authenticate_scraper(&self, given: Option<&[u8]>) -> Result<(), ApiError> {
        match (self.authenticate_admin(given), &self.tenants_file) {
            (Err(_), None) => self.check_api_key(given),
            (outcome, _) => outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn beyond_loopback_a_key_is_needed_and_admins_need_their_own() {
        let exposed = Settings {
            grpc: ([0, 0, 0, 0], 1).into(),
            ..Settings::default()
        };
        assert!(exposed.check().unwrap_err().contains("--api-key"));
        let open = Settings {
            allow_unauthenticated: true,
            ..exposed.clone()
        };
        assert!(
            open.check().is_ok()
                && open.check_api_key(None).is_ok()
                && open.authenticate_admin(None).is_err()
        );

        let mut keyed = Settings {
            api_key: Some("user".into()),
            ..exposed
        };
        assert!(keyed.check().is_ok() && keyed.check_api_key(Some(b"user")).is_ok());
        assert!(
            keyed.check_api_key(Some(b"use")).is_err()
                && keyed.authenticate_admin(Some(b"user")).is_err()
        );
        keyed.admin_key = Some("root".into());
        assert!(
            keyed.authenticate_admin(Some(b"root")).is_ok()
                && keyed.authenticate_admin(Some(b"user")).is_err()
        );
        for invalid in ["", "user", "root\r"] {
            keyed.admin_key = Some(invalid.into());
            assert!(keyed.check().is_err());
        }
    }
}
