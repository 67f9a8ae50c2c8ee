//! Clients that connect, and then say little or nothing.

use std::time::Duration;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::http::{CHAT, answer, ask, get, post, send_raw};
use super::{Client, serve};
use crate::fixtures::{tiny, until};

const MOMENT: Duration = Duration::from_millis(300);

/// What the server sends before it closes the connection.
async fn last_words(mut socket: TcpStream) -> String {
    let mut bytes = Vec::new();
    let closed = tokio::time::timeout(Duration::from_secs(60), socket.read_to_end(&mut bytes));
    let _ = closed.await.expect("the connection is still open");
    String::from_utf8_lossy(&bytes).into_owned()
}

#[tokio::test(flavor = "multi_thread")]
async fn silence_ends_a_connection_at_every_stage() {
    let (http, grpc) = serve(&tiny().await, |settings| {
        settings.header_timeout = MOMENT;
        settings.idle_timeout = MOMENT;
    })
    .await;
    let openings = [
        "",
        "POST /v1/chat/completions HTTP/1.1\r\nhost",
        "GET /health HTTP/1.1\r\nhost: x\r\n\r\n",
        "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0",
    ];
    let mut sockets = Vec::new();
    for address in [&http, &grpc] {
        for opening in openings {
            let mut socket = TcpStream::connect(address).await.unwrap();
            socket.write_all(opening.as_bytes()).await.unwrap();
            sockets.push(socket);
        }
    }
    assert!(
        last_words(send_raw(&http, "{", 100).await)
            .await
            .starts_with("HTTP/1.1 408")
    );
    for socket in sockets {
        last_words(socket).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_waits_for_the_server_is_not_silent() {
    let runtime = tiny().await;
    let (http, _) = serve(&runtime, |settings| settings.idle_timeout = MOMENT / 10).await;
    runtime.admin().pause_all().await.unwrap();
    let asked = tokio::spawn(answer(post(&http, CHAT).json(&ask(json!({})))));
    until(&runtime, |stats| stats.sessions == 1).await;
    tokio::time::sleep(5 * MOMENT).await;
    runtime.admin().resume_all().await.unwrap();
    assert_eq!(asked.await.unwrap().0, 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn health_checks_and_admins_get_in_when_work_fills_the_connections() {
    let runtime = tiny().await;
    let (http, grpc) = serve(&runtime, |settings| settings.max_connections = Some(8)).await;
    runtime.admin().pause_all().await.unwrap();
    let request = || post(&http, CHAT).json(&ask(json!({})));
    let waiting = Vec::from_iter((0..6).map(|_| tokio::spawn(answer(request()))));
    until(&runtime, |stats| stats.sessions == 6).await;
    assert_eq!(answer(request()).await.0, 429);
    let mut silent = Vec::new();
    for _ in 0..20 {
        silent.push(TcpStream::connect(&http).await.unwrap());
    }
    assert_eq!(get(&http, "health").await.status(), 200);
    let nothing = actorlm::serve::proto::actorlm::Nothing {};
    Client::new(&grpc, None)
        .admin
        .resume_all(nothing)
        .await
        .unwrap();
    for asked in waiting {
        assert_eq!(asked.await.unwrap().0, 200);
    }
}
