//! `actorlm top`: a live view of a server in the terminal. This file talks to the server and to the
//! terminal, `view.rs` holds what is shown and reads the keys, and `draw.rs` lays it out.

mod draw;
mod view;

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use actorlm::serve::Connection;
use actorlm::serve::proto::actorlm::admin_service_client::AdminServiceClient;
use actorlm::serve::proto::actorlm::tenant_service_client::TenantServiceClient;
use actorlm::serve::proto::actorlm::{
    DrainTenantRequest, ListTenantSessionsRequest, Nothing, Target, TenantName,
};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tonic::Status;

use crate::Failure;
use crate::admin::{ServerFlags, read_all};
use view::{Action, Reading, View};

/// The most sessions that are fetched. They are the first in the order that is shown.
const MAX_SESSIONS: u32 = 1000;
const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// A server that takes longer than this to answer is shown as unreachable.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long a tenant's work may go on when it is drained from here.
const DRAIN_DEADLINE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    server: ServerFlags,
    /// How often the view is refreshed
    #[arg(long, value_name = "TIME", default_value = "1s")]
    interval: humantime::Duration,
}

async fn read(
    connection: Connection,
    sort_by: &'static str,
    tenant: Option<String>,
) -> Result<Reading, Status> {
    let mut tenants = TenantServiceClient::new(connection.clone());
    let request = ListTenantSessionsRequest {
        sort_by: sort_by.into(),
        tenant,
        limit: Some(MAX_SESSIONS),
    };
    let reading = async {
        Ok(Reading {
            stats: AdminServiceClient::new(connection)
                .get_stats(Nothing {})
                .await?
                .into_inner(),
            at: Instant::now(),
            tenants: read_all(tenants.list(Nothing {}).await?).await?,
            sessions: read_all(tenants.list_sessions(request).await?).await?,
        })
    };
    tokio::time::timeout(PATIENCE, reading)
        .await
        .unwrap_or_else(|_| Err(Status::unavailable("no answer")))
}

/// Returns what to tell the user.
async fn perform(connection: Connection, action: Action) -> Result<String, Status> {
    let mut admin = AdminServiceClient::new(connection.clone());
    let mut tenants = TenantServiceClient::new(connection);
    let target = |id: u64| Target {
        session: id.to_string(),
    };
    match action.clone() {
        Action::Pause(id) => drop(admin.pause(target(id)).await?),
        Action::Resume(id) => drop(admin.resume(target(id)).await?),
        Action::Cancel(id) => drop(admin.cancel(target(id)).await?),
        Action::Close(id) => drop(admin.close(target(id)).await?),
        Action::PauseTenant(tenant) => drop(tenants.pause(TenantName { tenant }).await?),
        Action::ResumeTenant(tenant) => drop(tenants.resume(TenantName { tenant }).await?),
        Action::DrainTenant(tenant) => {
            let deadline_seconds = DRAIN_DEADLINE.as_secs_f64();
            tenants
                .drain(DrainTenantRequest {
                    tenant,
                    deadline_seconds,
                })
                .await?;
        }
    }
    Ok(format!("{action}: done"))
}

pub async fn run(flags: Flags) -> Result<(), Failure> {
    if !std::io::stdout().is_terminal() {
        return Err(
            "top needs a terminal; in a script, use `actorlm admin stats`, `tenants` or `list`"
                .into(),
        );
    }
    let connection = flags.server.connect(None)?;
    let mut view = View::new(flags.server.grpc.clone());
    // A wrong address or key is reported before the screen is taken over.
    let first = read(connection.clone(), view.session_order().1, None).await;
    view.show(first.map_err(|status| flags.server.explain(&status))?);

    let mut terminal = ratatui::try_init()?;
    let outcome = watch(&mut terminal, view, connection, &flags).await;
    // This fails if the terminal is gone, and `restore` would then panic in reporting that.
    let _ = ratatui::try_restore();
    outcome
}

async fn watch(
    terminal: &mut DefaultTerminal,
    mut view: View,
    connection: Connection,
    flags: &Flags,
) -> Result<(), Failure> {
    let (sender, mut events) = mpsc::channel(64);
    std::thread::spawn(move || {
        while let Ok(event) = event::read()
            && sender.blocking_send(event).is_ok()
        {}
    });
    let mut ticks = tokio::time::interval(MIN_INTERVAL.max(*flags.interval));
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut readings = JoinSet::new();
    let mut actions = JoinSet::<Result<String, Status>>::new();
    let mut terminated = std::pin::pin!(crate::serve::stop_signal()?);
    loop {
        terminal.draw(|frame| draw::draw(frame, &view))?;
        tokio::select! {
                    () = &mut terminated => return Ok(()),
                    _ = ticks.tick(), if readings.is_empty() => {
                        readings.spawn(read(connection.clone(), view.session_order().1, view.only_tenant.clone()));
                    }
                    Some(reading) = readings.join_next() => match reading? {
                        Ok(reading) => view.show(reading),
                        Err(status) => view.failure = Some(flags.server.explain(&status)),
                    },
                    Some(outcome) = actions.join_next() => {
                        view.notice = Some(outcome?.unwrap_or_else(|status| flags.server.explain(&status)));
                        ticks.reset_immediately();
                    }
                    event = events.recv() => match event {
                        None => return Ok(()),
                        Some(Event::Key(key)) if key.is_press() => {
                            let asked = (view.session_order(), view.only_tenant.clone());
                            if let Some(action) = view.press(key) {
                                view.notice = Some(format!("{action}: waiting for the server"));
        actions.spawn(perform(connection.clone(), action));
                            }
                            if view.has_quit {
                                return Ok(());
                            } else if asked != (view.session_order(), view.only_tenant.clone()) {
                                ticks.reset_immediately();
                            }
                        }
                        Some(_) => {}
                    },
                }
    }
}
