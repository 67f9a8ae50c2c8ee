//! Reaches a server's two ports directly, with a new connection for each HTTP request.

use actorlm::serve::proto::actorlm::admin_service_client::AdminServiceClient;
use actorlm::serve::proto::actorlm::session_service_client::SessionServiceClient;
use actorlm::serve::{Connection, connect};
use http_body_util::BodyExt;
use hyper::body::Bytes;
use hyper::{Method, Request, header};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpStream;

use crate::Failure;

pub const CHAT_ROUTE: &str = "/v1/chat/completions";

#[derive(Clone)]
pub struct Endpoints {
    pub http: String,
    pub grpc: String,
    /// The server's `--max-sessions`.
    pub max_sessions: usize,
    pub api_key: Option<String>,
    pub admin_key: Option<String>,
}

pub struct Answer {
    status: u16,
    body: Bytes,
}

impl Answer {
    /// The body, if the status is one of these.
    pub fn expect(self, statuses: &[u16]) -> Result<Bytes, Failure> {
        if statuses.contains(&self.status) {
            return Ok(self.body);
        }
        let start = String::from_utf8_lossy(&self.body[..self.body.len().min(300)]);
        Err(format!(
            "the status is {}, not one of {statuses:?}: {start}",
            self.status
        )
        .into())
    }
}

impl Endpoints {
    pub fn sessions(&self) -> Result<SessionServiceClient<Connection>, Failure> {
        Ok(SessionServiceClient::new(connect(
            &self.grpc,
            self.api_key.as_deref(),
        )?))
    }

    pub fn admin(&self) -> Result<AdminServiceClient<Connection>, Failure> {
        let key = self.admin_key.as_ref().or(self.api_key.as_ref());
        Ok(AdminServiceClient::new(connect(
            &self.grpc,
            key.map(String::as_str),
        )?))
    }

    pub fn authorization(&self) -> String {
        format!("Bearer {}", self.api_key.as_deref().unwrap_or("none"))
    }

    pub async fn get(&self, route: &str) -> Result<Answer, Failure> {
        self.send(Method::GET, route, Bytes::new()).await
    }

    /// Dropping the future hangs up.
    pub async fn post_chat(&self, body: impl Into<Bytes>) -> Result<Answer, Failure> {
        self.send(Method::POST, CHAT_ROUTE, body.into()).await
    }

    /// The reply to a request that must succeed.
    pub async fn post_json(&self, route: &str, body: &Value) -> Result<Value, Failure> {
        let answer = self
            .send(Method::POST, route, body.to_string().into())
            .await?;
        Ok(serde_json::from_slice(&answer.expect(&[200])?)?)
    }

    pub async fn delete(&self, route: &str) -> Result<Answer, Failure> {
        self.send(Method::DELETE, route, Bytes::new()).await
    }

    async fn send(&self, method: Method, route: &str, body: Bytes) -> Result<Answer, Failure> {
        let socket = TcpStream::connect(&self.http).await?;
        socket.set_nodelay(true)?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
        tokio::spawn(connection);
        let request = Request::builder()
            .method(method)
            .uri(route)
            .header(header::HOST, &self.http)
            .header(header::AUTHORIZATION, self.authorization())
            .body(http_body_util::Full::new(body))?;
        let response = sender.send_request(request).await?;
        Ok(Answer {
            status: response.status().as_u16(),
            body: response.into_body().collect().await?.to_bytes(),
        })
    }
}
