//! `actorlm admin`: one admin message to a server, and its answer as a table or as JSON.

use std::io::{self, Write};

use actorlm::serve::proto::actorlm::admin_service_client::AdminServiceClient;
use actorlm::serve::proto::actorlm::storage_service_client::StorageServiceClient;
use actorlm::serve::proto::actorlm::tenant_service_client::TenantServiceClient;
use actorlm::serve::proto::actorlm::*;
use actorlm::serve::{Connection, Settings, connect_about};
use serde_json::{Value, json};
use tonic::{Code, Status};

use crate::{Failure, print_json};

const SESSION_COLUMNS: [&str; 9] = [
    "id",
    "state",
    "history_tokens",
    "kv_bytes",
    "host_bytes",
    "tokens_per_second",
    "idle_seconds",
    "label",
    "tenant",
];
const TENANT_COLUMNS: [&str; 11] = [
    "name",
    "state",
    "weight",
    "sessions",
    "requests",
    "kv_bytes",
    "stored_bytes",
    "prompt_tokens",
    "cached_tokens",
    "generated_tokens",
    "refusals",
];
const SNAPSHOT_COLUMNS: [&str; 3] = ["name", "bytes", "saved_unix_seconds"];

/// How to reach a server as its admin.
#[derive(clap::Args)]
pub struct ServerFlags {
    /// The server's gRPC address
    #[arg(long, global = true, value_name = "ADDR", default_value_t = Settings::default().grpc.to_string())]
    pub grpc: String,
    /// The server's admin key; on loopback without one, its API key
    #[arg(long, global = true, value_name = "KEY")]
    admin_key: Option<String>,
}

impl ServerFlags {
    pub fn connect(&self, tenant: Option<&str>) -> Result<Connection, String> {
        connect_about(&self.grpc, self.admin_key.as_deref(), tenant)
    }

    /// A failed call, in words.
    pub fn explain(&self, status: &Status) -> String {
        match status.code() {
            Code::Unavailable => format!(
                "{}: {}; check --grpc, and that the server runs",
                self.grpc,
                status.message()
            ),
            _ => status.message().into(),
        }
    }
}

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    server: ServerFlags,
    /// The tenant whose session ids and snapshots are meant, and whose sessions alone are listed
    #[arg(long, global = true, value_name = "NAME")]
    tenant: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Args)]
struct Named {
    /// A session's id, or its number in the list
    session: String,
}

impl From<Named> for tonic::Request<Target> {
    fn from(Named { session }: Named) -> Self {
        Self::new(Target { session })
    }
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Show sessions, memory and work done
    Stats,
    /// List the open sessions
    List {
        /// The order
        #[arg(long, default_value = "id", value_parser = ["id", "label", "state", "kv-bytes", "tokens-per-second", "history-tokens", "idle"])]
        sort: String,
    },
    /// Show one session
    Inspect(Named),
    /// End a session's operation
    Cancel(Named),
    /// Keep a session out of steps
    Pause(Named),
    /// Undo a pause
    Resume(Named),
    /// Keep all sessions out of steps
    PauseAll,
    /// Undo every pause and every drain
    ResumeAll,
    /// Set a session's share of steps
    SetPriority {
        #[command(flatten)]
        of: Named,
        /// From 1 to 1000; 10 is usual
        priority: u32,
    },
    /// Limit a session's tokens a second
    SetTokenRate {
        #[command(flatten)]
        of: Named,
        /// Without it, the limit is lifted
        rate: Option<f64>,
    },
    /// Limit a session's replies and history; a limit that is left out is lifted
    SetLengthLimits {
        #[command(flatten)]
        of: Named,
        /// The longest reply
        #[arg(long)]
        max_tokens: Option<u64>,
        /// The longest history
        #[arg(long)]
        max_history: Option<u64>,
    },
    /// Change how steps reach the device
    SetDispatch {
        #[arg(value_parser = ["batched", "serial", "streams"])]
        dispatch: String,
    },
    /// Move a session's KV to the host
    Park(Named),
    /// Kill a session's actor, and wait for the next
    Restart(Named),
    /// Make a session's actor panic, and wait for the next
    Crash(Named),
    /// Close a session
    Close(Named),
    /// List the tenants, with their usage
    Tenants,
    /// Keep a tenant's sessions out of steps
    PauseTenant { name: String },
    /// Undo a tenant's pause or drain
    ResumeTenant { name: String },
    /// Refuse a tenant's new work, and wait for the rest
    DrainTenant {
        name: String,
        /// Cancel what lasts longer
        #[arg(long, value_name = "TIME", default_value = "30s")]
        deadline: humantime::Duration,
    },
    /// Delete all that a tenant has, and print the usage that it had
    EraseTenant { name: String },
    /// Read the tenants file again, and say what is wrong with it
    ReloadTenants,
    /// List the saved snapshots
    Snapshots,
    /// Delete a saved snapshot
    DeleteSnapshot {
        /// The name that it was saved under
        name: String,
    },
    /// Recount every page and stream; any problem gives exit status 1
    Audit,
    /// Refuse new work, and wait for the rest
    Drain {
        /// Cancel what lasts longer
        #[arg(long, value_name = "TIME", default_value = "30s")]
        deadline: humantime::Duration,
    },
    /// End every session, and the server
    Shutdown,
    /// Print events as they happen
    Events,
    /// Cause a fault in a server that has --allow-faults
    Inject {
        /// Such as failed-row, failed-allocation or lost-device
        fault: String,
    },
}

impl Verb {
    /// The others act on the whole server, or name their tenant themselves.
    fn takes_tenant(&self) -> bool {
        matches!(
            self,
            Self::List { .. }
                | Self::Inspect(_)
                | Self::Cancel(_)
                | Self::Pause(_)
                | Self::Resume(_)
                | Self::SetPriority { .. }
                | Self::SetTokenRate { .. }
                | Self::SetLengthLimits { .. }
                | Self::Park(_)
                | Self::Restart(_)
                | Self::Crash(_)
                | Self::Close(_)
                | Self::Snapshots
                | Self::DeleteSnapshot { .. }
        )
    }
}

#[derive(serde::Serialize)]
struct AllStats {
    #[serde(flatten)]
    engine: Stats,
    #[serde(flatten)]
    storage: StorageStats,
}

pub async fn run(flags: Flags) -> Result<(), Failure> {
    if flags.tenant.is_some() && !flags.verb.takes_tenant() {
        return Err("this verb does not take --tenant; for a whole tenant, use pause-tenant, resume-tenant, drain-tenant or erase-tenant with its name".into());
    }
    let connection = flags.server.connect(flags.tenant.as_deref())?;
    let lists_tenants = matches!(flags.verb, Verb::Tenants);
    let answer = send(connection, flags.verb, flags.tenant, flags.json)
        .await
        .map_err(|failure| match failure.downcast_ref::<Status>() {
            Some(status) => flags.server.explain(status).into(),
            None => failure,
        })?;
    match &answer {
        Value::Null => {}
        _ if flags.json => print_json(&answer)?,
        Value::Array(tenants) if lists_tenants => print_rows(
            &Vec::from_iter(tenants.iter().map(tenant_row)),
            &TENANT_COLUMNS,
        )?,
        Value::Array(sessions) => {
            // The last column is left out where there are no tenants to tell apart.
            let has_tenants = sessions.iter().any(|session| {
                session["tenant"]
                    .as_str()
                    .is_some_and(|name| name != actorlm::DEFAULT_TENANT)
            });
            print_rows(
                sessions,
                &SESSION_COLUMNS[..SESSION_COLUMNS.len() - usize::from(!has_tenants)],
            )?;
        }
        Value::Object(listing) if let Some(Value::Array(snapshots)) = listing.get("snapshots") => {
            print_rows(snapshots, &SNAPSHOT_COLUMNS)?;
            writeln!(io::stdout(), "quota_bytes  {}", listing["quota_bytes"])?;
        }
        _ => print_table(fields("", &answer).into_iter().map(Vec::from).collect())?,
    }
    match answer["problems"].get(0) {
        Some(_) => Err("the audit found problems".into()),
        None => Ok(()),
    }
}

async fn send(
    connection: Connection,
    verb: Verb,
    tenant: Option<String>,
    as_json: bool,
) -> Result<Value, Failure> {
    let mut client = AdminServiceClient::new(connection.clone());
    let mut tenants = TenantServiceClient::new(connection.clone());
    let mut storage = StorageServiceClient::new(connection);
    let one = |named: Named| tonic::Request::from(named);
    match verb {
        Verb::Stats => {
            let stats = AllStats {
                engine: client.get_stats(Nothing {}).await?.into_inner(),
                storage: storage
                    .get_stats(GetStorageStatsRequest {})
                    .await?
                    .into_inner(),
            };
            return Ok(json!(stats));
        }
        Verb::Inspect(of) => return Ok(json!(client.inspect(one(of)).await?.get_ref())),
        Verb::Audit => return Ok(json!(client.run_audit(Nothing {}).await?.get_ref())),
        Verb::Snapshots => {
            return Ok(json!(
                storage
                    .list_snapshots(ListSnapshotsRequest {})
                    .await?
                    .get_ref()
            ));
        }
        Verb::DeleteSnapshot { name } => {
            storage
                .delete_snapshot(DeleteSnapshotRequest { name })
                .await?;
            return Ok(json!({}));
        }
        Verb::Close(of) => {
            return Ok(
                json!({ "history_tokens": client.close(one(of)).await?.get_ref().history_length }),
            );
        }
        Verb::Drain { deadline } => {
            let drained = client
                .drain(DrainRequest {
                    deadline_seconds: deadline.as_secs_f64(),
                })
                .await?;
            return Ok(json!({ "cancelled": drained.get_ref().cancelled }));
        }
        Verb::List { sort } => {
            let request = ListTenantSessionsRequest {
                sort_by: sort.replace('-', "_"),
                tenant,
                limit: None,
            };
            let sessions = read_all(tenants.list_sessions(request).await?).await?;
            return Ok(sessions
                .into_iter()
                .map(|listed| {
                    let mut session = json!(listed.session);
                    session["tenant"] = listed.tenant.into();
                    session
                })
                .collect());
        }
        Verb::Tenants => return Ok(json!(read_all(tenants.list(Nothing {}).await?).await?)),
        Verb::DrainTenant { name, deadline } => {
            let drained = tenants
                .drain(DrainTenantRequest {
                    tenant: name,
                    deadline_seconds: deadline.as_secs_f64(),
                })
                .await?;
            return Ok(json!({ "cancelled": drained.get_ref().cancelled }));
        }
        Verb::EraseTenant { name } => {
            return Ok(json!(
                tenants.erase(TenantName { tenant: name }).await?.get_ref()
            ));
        }
        Verb::PauseTenant { name } => tenants.pause(TenantName { tenant: name }).await,
        Verb::ResumeTenant { name } => tenants.resume(TenantName { tenant: name }).await,
        Verb::ReloadTenants => tenants.reload(Nothing {}).await,
        Verb::Events => {
            let mut events = client.subscribe(Nothing {}).await?.into_inner();
            while let Some(event) = events.message().await? {
                print_event(json!(event), as_json)?;
            }
            return Ok(Value::Null);
        }
        Verb::Cancel(of) => client.cancel(one(of)).await,
        Verb::Pause(of) => client.pause(one(of)).await,
        Verb::Resume(of) => client.resume(one(of)).await,
        Verb::PauseAll => client.pause_all(Nothing {}).await,
        Verb::ResumeAll => client.resume_all(Nothing {}).await,
        Verb::SetPriority { of, priority } => {
            client
                .set_priority(SetPriorityRequest {
                    session: of.session,
                    priority,
                })
                .await
        }
        Verb::SetTokenRate { of, rate } => {
            client
                .set_token_rate(SetTokenRateRequest {
                    session: of.session,
                    token_rate: rate,
                })
                .await
        }
        Verb::SetLengthLimits {
            of,
            max_tokens,
            max_history,
        } => {
            let length_limits = Some(LengthLimits {
                max_tokens,
                max_history,
            });
            client
                .set_length_limits(SetLengthLimitsRequest {
                    session: of.session,
                    length_limits,
                })
                .await
        }
        Verb::SetDispatch { dispatch } => {
            client.set_dispatch(SetDispatchRequest { dispatch }).await
        }
        Verb::Park(of) => client.park(one(of)).await,
        Verb::Restart(of) => client.restart(one(of)).await,
        Verb::Crash(of) => client.crash(one(of)).await,
        Verb::Shutdown => client.shut_down(Nothing {}).await,
        Verb::Inject { fault } => {
            client
                .inject(InjectRequest {
                    fault: fault.replace('-', "_"),
                })
                .await
        }
    }?;
    Ok(json!({}))
}

/// Every message of a streamed answer.
pub async fn read_all<T>(answer: tonic::Response<tonic::Streaming<T>>) -> Result<Vec<T>, Status> {
    let mut stream = answer.into_inner();
    let mut messages = Vec::new();
    while let Some(message) = stream.message().await? {
        messages.push(message);
    }
    Ok(messages)
}

/// What a tenant is doing, in a word.
pub fn tenant_state(tenant: &TenantInfo) -> &'static str {
    match tenant {
        TenantInfo { draining: true, .. } => "draining",
        TenantInfo { paused: true, .. } => "paused",
        TenantInfo {
            past_limit: true, ..
        } => "limited",
        _ => "ok",
    }
}

/// A tenant's fields without their nesting, and its state.
fn tenant_row(tenant: &Value) -> Value {
    let state = tenant_state(&serde_json::from_value(tenant.clone()).unwrap_or_default());
    fields("", tenant)
        .into_iter()
        .chain([["state".into(), state.into()]])
        .map(|[name, cell]| (name, cell))
        .collect()
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text
            .chars()
            .map(|c| if c.is_control() { ' ' } else { c })
            .collect(),
        Value::Number(number) if number.is_f64() => {
            format!("{:.2}", number.as_f64().unwrap_or_default())
        }
        _ => value.to_string(),
    }
}

/// A name and a cell for each field, however deep.
fn fields(name: &str, value: &Value) -> Vec<[String; 2]> {
    match value {
        Value::Object(inner) => inner
            .iter()
            .flat_map(|(name, value)| fields(name, value))
            .collect(),
        Value::Array(items) => items.iter().flat_map(|item| fields(name, item)).collect(),
        _ => vec![[name.into(), cell(value)]],
    }
}

fn print_event(mut event: Value, as_json: bool) -> Result<(), Failure> {
    event
        .as_object_mut()
        .into_iter()
        .for_each(|fields| fields.retain(|_, value| !value.is_null()));
    if as_json {
        return print_json(&event);
    }
    let pairs: Vec<_> = fields("", &event)
        .iter()
        .map(|pair| pair.join("="))
        .collect();
    Ok(writeln!(io::stdout(), "{}", pairs.join(" "))?)
}

fn print_rows(items: &[Value], columns: &[&str]) -> io::Result<()> {
    let mut rows = vec![Vec::from_iter(columns.iter().map(ToString::to_string))];
    for item in items {
        rows.push(columns.iter().map(|column| cell(&item[column])).collect());
    }
    print_table(rows)
}

fn print_table(rows: Vec<Vec<String>>) -> io::Result<()> {
    let width = |column: usize| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    rows.iter().try_for_each(|row| {
        let line: String = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        writeln!(io::stdout(), "{}", line.trim_end())
    })
}
