//! A gRPC connection for this project's own commands.

use std::time::Duration;

use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};

/// What the clients in [`proto`](super::proto) take.
pub type Connection = InterceptedService<Channel, Bearer>;

/// In an admin call, this names the tenant whose labels and snapshots are meant.
pub(super) const TENANT_METADATA: &str = "x-actorlm-tenant";

/// Sends a key with every call, and perhaps a tenant's name.
#[derive(Clone)]
pub struct Bearer {
    key: Option<AsciiMetadataValue>,
    tenant: Option<AsciiMetadataValue>,
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        for (name, value) in [
            ("authorization", &self.key),
            (TENANT_METADATA, &self.tenant),
        ] {
            if let Some(value) = value {
                request.metadata_mut().insert(name, value.clone());
            }
        }
        Ok(request)
    }
}

/// Connects to `HOST:PORT` at the first call, and again after a break.
pub fn connect(address: &str, key: Option<&str>) -> Result<Connection, String> {
    connect_about(address, key, None)
}

/// The same for admin calls about one tenant's labels and snapshots.
pub fn connect_about(
    address: &str,
    key: Option<&str>,
    tenant: Option<&str>,
) -> Result<Connection, String> {
    let tenant = tenant
        .map(str::parse)
        .transpose()
        .map_err(|_| "a tenant's name must be ASCII letters, digits, `-` and `_`")?;
    let endpoint =
        Endpoint::from_shared(format!("http://{}", address.trim_start_matches("http://")));
    let endpoint = endpoint
        .map_err(|_| format!("{address:?} is not an address; write one such as 127.0.0.1:50051"))?;
    let bearer = key
        .map(|key| format!("Bearer {key}").parse())
        .transpose()
        .map_err(|_| "a key must be visible ASCII characters")?;
    Ok(InterceptedService::new(
        endpoint
            .connect_timeout(Duration::from_secs(10))
            .connect_lazy(),
        Bearer {
            key: bearer,
            tenant,
        },
    ))
}
