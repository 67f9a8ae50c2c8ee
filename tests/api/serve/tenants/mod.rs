//! A server with `--tenants`. Each tenant's key is its name followed by `-key`.

mod isolation;
mod limits;
mod monitoring;
mod usage;

use std::path::PathBuf;

use reqwest::{Method, RequestBuilder};
use serde_json::Value;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::Client;
use super::http::answer;
use super::process::Served;

const ADMIN_KEY: &str = "admin-key";

fn entry(name: &str, settings: &str) -> String {
    let hash: String = Sha256::digest(format!("{name}-key"))
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    format!("[tenants.{name}]\nkey_sha256 = [\"{hash}\"]\n{settings}\n")
}

struct Tenanted {
    served: Served,
    folder: TempDir,
    flags: Vec<String>,
    client: reqwest::Client,
}

impl Tenanted {
    /// With the tenants `a`, which has these settings, and `b`.
    fn start(settings: &str, flags: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().display();
        std::fs::write(
            format!("{path}/tenants.toml"),
            entry("a", settings) + &entry("b", ""),
        )
        .unwrap();
        let own = [
            format!("--tenants={path}/tenants.toml"),
            format!("--state-dir={path}/state"),
            format!("--admin-key={ADMIN_KEY}"),
        ];
        let flags = Vec::from_iter(own.into_iter().chain(flags.iter().map(ToString::to_string)));
        Self {
            served: Served::start(&Vec::from_iter(flags.iter().map(String::as_str))),
            folder,
            flags,
            client: reqwest::Client::builder().no_proxy().build().unwrap(),
        }
    }

    fn kill_and_restart(&mut self) {
        self.served.child.kill().unwrap();
        self.served.child.wait().unwrap();
        self.served = Served::start(&Vec::from_iter(self.flags.iter().map(String::as_str)));
    }

    fn file(&self) -> PathBuf {
        self.folder.path().join("tenants.toml")
    }

    fn request(&self, tenant: &str, method: Method, path: &str) -> RequestBuilder {
        let url = format!("http://{}{path}", self.served.http);
        self.client
            .request(method, url)
            .bearer_auth(format!("{tenant}-key"))
    }

    async fn post(&self, tenant: &str, path: &str, body: Value) -> (u16, Value) {
        answer(self.request(tenant, Method::POST, path).json(&body)).await
    }

    async fn ok(&self, tenant: &str, path: &str, body: Value) -> Value {
        let (status, reply) = self.post(tenant, path, body).await;
        assert_eq!(status, 200, "{reply}");
        reply
    }

    async fn metrics(&self) -> String {
        self.request("admin", Method::GET, "/metrics")
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap()
    }

    fn grpc(&self, tenant: &str) -> Client {
        Client::new(&self.served.grpc, Some(&format!("{tenant}-key")))
    }

    fn admin(&self, words: &str) -> Value {
        let ran = self
            .served
            .admin(&format!("{words} --json --admin-key {ADMIN_KEY}"));
        serde_json::from_str(&ran.stdout()).unwrap()
    }

    fn tenant(&self, name: &str) -> Value {
        let tenants = self.admin("tenants");
        tenants
            .as_array()
            .unwrap()
            .iter()
            .find(|tenant| tenant["name"] == name)
            .unwrap()
            .clone()
    }
}
