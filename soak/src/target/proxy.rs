//! A TCP proxy in front of a server. It can break every connection at once, and keeps its address when the server gets another.

use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

pub struct Proxy {
    pub address: SocketAddr,
    /// Connections last until this is set again, or dropped.
    server: watch::Sender<String>,
}

async fn forward(mut near: TcpStream, server: String) -> std::io::Result<()> {
    let mut far = TcpStream::connect(server).await?;
    near.set_nodelay(true)?;
    far.set_nodelay(true)?;
    tokio::io::copy_bidirectional(&mut near, &mut far)
        .await
        .map(drop)
}

impl Proxy {
    pub async fn to(server: String) -> std::io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let server = watch::Sender::new(server);
        let address = listener.local_addr()?;
        let watched = server.subscribe();
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                let mut watched = watched.clone();
                let server = watched.borrow_and_update().clone();
                tokio::spawn(async move {
                    tokio::select! {
                        _ = forward(near, server) => {}
                        _ = watched.changed() => {}
                    }
                });
            }
        });
        Ok(Self { address, server })
    }

    pub fn cut(&self, new_server: Option<String>) {
        let server = new_server.unwrap_or_else(|| self.server.borrow().clone());
        self.server.send_replace(server);
    }
}
