//! `actorlm state`: looks into a state folder, and moves sessions in and out of it.

use std::io::{self, Write};
use std::path::PathBuf;

use actorlm::{DEFAULT_TENANT, ModelFlags, StateReader};
use serde_json::json;

use crate::{Failure, print_json, with_runtime};

#[derive(clap::Args)]
pub struct Flags {
    /// The state folder
    #[arg(long, value_name = "DIR", global = true, env = "ACTORLM_STATE_DIR")]
    state_dir: Option<PathBuf>,
    /// The tenant whose session is exported or imported, or whose sessions or usage alone are listed
    #[arg(long, value_name = "NAME", global = true)]
    tenant: Option<String>,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show each session's label, length and last use
    List {
        /// Print one JSON object for each
        #[arg(long)]
        json: bool,
    },
    /// Print each tenant's usage, as a line of JSON
    Usage,
    /// Write one session as a snapshot
    Export { label: String, file: PathBuf },
    /// Add a snapshot as a session. This loads the model, and no server may have the folder open
    Import {
        file: PathBuf,
        label: String,
        /// Take a snapshot of another model, by rendering its messages again
        #[arg(long)]
        migrate: bool,
        #[command(flatten)]
        model: Box<ModelFlags>,
    },
    /// Copy everything into a new folder, also while a server runs
    Backup { folder: PathBuf },
    /// Verify every session and snapshot, and fail if any is damaged
    Check,
}

fn list(reader: &StateReader, tenant: Option<&str>, as_json: bool) -> Result<(), Failure> {
    let mut out = io::stdout();
    if !as_json {
        writeln!(out, "{:<20}  {:>8}  label", "last used", "tokens")?;
    }
    for session in reader
        .list()?
        .into_iter()
        .filter(|session| tenant.is_none_or(|name| name == session.tenant))
    {
        let last_used = humantime::format_rfc3339_seconds(session.last_used).to_string();
        if as_json {
            print_json(
                &json!({ "label": session.label, "history_tokens": session.history_tokens, "evictable": session.is_evictable, "last_used": last_used, "tenant": session.tenant }),
            )?;
        } else {
            let owner = match &*session.tenant {
                DEFAULT_TENANT => String::new(),
                name => format!("  (tenant {name})"),
            };
            writeln!(
                out,
                "{last_used}  {:>8}  {}{owner}",
                session.history_tokens, session.label
            )?;
        }
    }
    Ok(())
}

fn check(reader: &StateReader) -> Result<(), Failure> {
    let faults = reader.check()?;
    for fault in &faults {
        writeln!(io::stdout(), "{fault}")?;
    }
    match faults.len() {
        0 => Ok(writeln!(
            io::stdout(),
            "no damage found; sessions: {}",
            reader.list()?.len()
        )?),
        count => Err(format!("faults found: {count}; restore the folder from a backup").into()),
    }
}

pub async fn run(flags: Flags) -> Result<(), Failure> {
    let folder = flags.state_dir.ok_or("give the folder with --state-dir")?;
    let reader = || StateReader::open(&folder);
    let tenant = flags.tenant.as_deref().unwrap_or(DEFAULT_TENANT);
    match flags.action {
        Action::List { json } => list(&reader()?, flags.tenant.as_deref(), json),
        Action::Usage => {
            let mut accounts = reader()?.usage()?;
            accounts.retain(|(name, _)| flags.tenant.as_ref().is_none_or(|wanted| wanted == name));
            for (tenant, usage) in accounts {
                let mut line = json!(usage);
                line["tenant"] = tenant.into();
                print_json(&line)?;
            }
            Ok(())
        }
        Action::Export { label, file } => Ok(reader()?.export_of_tenant(tenant, &label, file)?),
        Action::Backup { folder } => Ok(reader()?.backup(folder)?),
        Action::Check => check(&reader()?),
        Action::Import {
            file,
            label,
            migrate,
            model,
        } => {
            with_runtime(model.builder().state_dir(&folder), async |runtime| {
                let runtime = runtime.for_tenant(tenant)?;
                match migrate {
                    true => runtime.load_migrating(file, Some(&label)).await?,
                    false => runtime.load_as(file, label).await?,
                };
                Ok(())
            })
            .await
        }
    }
}
