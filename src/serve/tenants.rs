//! Which tenant each key belongs to, reading that again while the server runs, and erasing a tenant.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::RwLock;
use tokio::sync::{Mutex, Notify};

use super::tenants_file::{KeyHash, TenantsFile, hash_key};
use super::{ApiError, ServerState};
use crate::runtime::blocking;
use crate::{Error, Runtime, Usage};

/// Asks a [`Server`](super::Server) to read its tenants file again. If the file is bad, the server logs why and keeps the old one in force.
#[derive(Debug, Clone, Default)]
pub struct TenantsReloader(Arc<Notify>);

impl TenantsReloader {
    /// Returns at once. A call before the server runs takes effect when it does.
    pub fn reload(&self) {
        self.0.notify_one();
    }
}

/// The keys of the tenants file that is in force.
#[derive(Default)]
pub(super) struct TenantKeys {
    runtimes: RwLock<HashMap<KeyHash, Runtime>>,
    /// Reloads take turns, so that an older file never replaces a newer one.
    reloading: Mutex<()>,
    has_failed: AtomicBool,
}

impl TenantKeys {
    /// The runtime's handle for this key's tenant.
    pub fn find(&self, key: &[u8]) -> Option<Runtime> {
        self.runtimes.read().get(&hash_key(key)).cloned()
    }

    /// Whether the latest reload failed.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }

    /// Puts a file in force. A tenant that it no longer names loses its keys, and keeps its data.
    pub async fn apply(&self, file: TenantsFile, runtime: &Runtime) -> Result<(), Error> {
        // All that can be refused comes before the first change.
        for name in file.policies.keys() {
            runtime.for_tenant(name)?;
        }
        let mut runtimes = HashMap::new();
        for (hash, name) in file.keys {
            runtimes.insert(hash, runtime.for_tenant(&name)?);
        }
        for (name, policy) in file.policies {
            runtime.admin().set_tenant_policy(&name, policy).await?;
        }
        *self.runtimes.write() = runtimes;
        Ok(())
    }
}

impl ServerState {
    pub async fn reload_tenants(self: &Arc<Self>) -> Result<(), String> {
        let path = self
            .settings
            .tenants_file
            .clone()
            .ok_or("the server was started without --tenants")?;
        let _turn = self.tenant_keys.reloading.lock().await;
        let server = self.clone();
        let reload = async {
            let read = blocking(move || Ok::<_, Error>(TenantsFile::read(&path, &server.settings)));
            let file = read.await.map_err(|failure| failure.to_string())??;
            let keys = file.keys.len();
            self.tenant_keys
                .apply(file, &self.operator)
                .await
                .map_err(|failure| failure.to_string())?;
            Ok::<_, String>(keys)
        };
        let outcome = reload.await;
        self.tenant_keys
            .has_failed
            .store(outcome.is_err(), Ordering::Relaxed);
        match &outcome {
            Ok(keys) => tracing::info!(keys, "the tenants file was read again"),
            Err(cause) => tracing::error!(
                cause,
                "the tenants file is bad, so the old one stays in force"
            ),
        }
        outcome.map(drop)
    }

    /// Reloads whenever `reloader` asks, for as long as it is polled.
    pub async fn keep_reloading(
        self: &Arc<Self>,
        reloader: &TenantsReloader,
    ) -> std::convert::Infallible {
        loop {
            reloader.0.notified().await;
            let _ = self.reload_tenants().await;
        }
    }

    /// The account is emptied last, so that an erasure which fails can be repeated and still tell what that held.
    pub async fn erase_tenant(&self, name: &str) -> Result<Usage, ApiError> {
        let tenant = self.operator.engine.tenants().get(name)?;
        self.response_store
            .of_tenant(tenant.clone())
            .erase()
            .await?;
        if let Some(folder) = &self.snapshot_folder {
            folder.of_tenant(tenant).erase().await?;
        }
        Ok(self.operator.admin().erase_tenant(name).await?)
    }
}
