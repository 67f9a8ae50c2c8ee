//! Authentication with API keys and admin keys.

use super::{ApiError, ErrorKind, Settings};

/// Checks a bearer token. It compares hashes, which takes constant time.
fn check(key: &str, flag: &str, authorization: Option<&[u8]>) -> Result<(), ApiError> {
    let given = authorization.and_then(|header| header.split_at_checked("Bearer ".len()));
    match given {
        Some((scheme, given))
            if scheme.eq_ignore_ascii_case(b"Bearer ")
                && blake3::hash(given.trim_ascii()) == blake3::hash(key.as_bytes()) =>
        {
            Ok(())
        }
        _ => Err(ApiError::new(
            ErrorKind::Unauthenticated,
            format!(
                "the key is missing or wrong; send the server's {flag} as `Authorization: Bearer KEY`"
            ),
        )),
    }
}

impl Settings {
    pub(super) fn check(&self) -> Result<(), String> {
        let exposed = [self.http, self.grpc]
            .into_iter()
            .find(|address| !address.ip().is_loopback());
        if let Some(address) =
            exposed.filter(|_| self.api_key.is_none() && !self.allow_unauthenticated)
        {
            return Err(format!(
                "{address} can be reached from other machines; give --api-key, or --allow-unauthenticated"
            ));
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

    pub(super) fn authenticate_client(&self, authorization: Option<&[u8]>) -> Result<(), ApiError> {
        match &self.api_key {
            Some(key) => check(key, "--api-key", authorization),
            None => Ok(()),
        }
    }

    pub(super) fn authenticate_admin(&self, authorization: Option<&[u8]>) -> Result<(), ApiError> {
        match &self.admin_key {
            Some(key) => check(key, "--admin-key", authorization),
            None if self.grpc.ip().is_loopback() => self.authenticate_client(authorization),
            None => Err(ApiError::new(
                ErrorKind::Forbidden,
                "admin calls are off on this address; start the server with --admin-key",
            )),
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
                && open.authenticate_client(None).is_ok()
                && open.authenticate_admin(None).is_err()
        );

        let mut keyed = Settings {
            api_key: Some("user".into()),
            ..exposed
        };
        assert!(keyed.check().is_ok() && keyed.authenticate_client(Some(b"bearer user")).is_ok());
        assert!(
            keyed.authenticate_client(Some(b"Bearer use")).is_err()
                && keyed.authenticate_admin(Some(b"Bearer user")).is_err()
        );
        keyed.admin_key = Some("root".into());
        assert!(
            keyed.authenticate_admin(Some(b"Bearer root")).is_ok()
                && keyed.authenticate_admin(Some(b"Bearer user")).is_err()
        );
        for invalid in ["", "user", "root\r"] {
            keyed.admin_key = Some(invalid.into());
            assert!(keyed.check().is_err());
        }
    }
}
