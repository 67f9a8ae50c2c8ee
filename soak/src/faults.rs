//! The faults that are injected into the whole target, and the bugs that can be planted in it.

use std::path::Path;
use std::time::Duration;

use actorlm::{Dispatch, Fault};
use tokio::time::sleep;

use crate::Failure;
use crate::results::Check;
use crate::run::Run;
use crate::target::{AdminCall, Outage};

/// The most failures of one kind that may be on their way to callers.
const MAX_PENDING_FAULTS: u64 = 32;

/// Bugs that each break one promise.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum PlantedBug {
    FlippedKvBit,
    SwappedPages,
    LeakedPage,
    LostToken,
    StarvedSession,
    StaleState,
}

/// Plants the bug again and again, as one may land where nothing reads it, or be caught by another check first.
pub async fn plant(run: &Run, bug: PlantedBug) -> Result<(), Failure> {
    let own_check = match bug {
        PlantedBug::FlippedKvBit | PlantedBug::SwappedPages | PlantedBug::StaleState => Check::Bits,
        PlantedBug::LeakedPage => Check::Accounting,
        PlantedBug::LostToken => Check::History,
        PlantedBug::StarvedSession => Check::Wait,
    };
    let is_caught = || {
        run.results
            .lock()
            .violations
            .iter()
            .any(|violation| violation.check == own_check)
    };
    while run.is_running() && !is_caught() {
        sleep(Duration::from_millis(50)).await;
        plant_once(run, bug).await?;
    }
    run.end();
    Ok(())
}

pub async fn plant_once(run: &Run, bug: PlantedBug) -> Result<(), Failure> {
    let fault = match bug {
        PlantedBug::FlippedKvBit => Fault::FlippedKvBit,
        PlantedBug::SwappedPages => Fault::SwappedPages,
        PlantedBug::LeakedPage => Fault::LeakedPage,
        PlantedBug::LostToken => Fault::LostToken,
        PlantedBug::StaleState => Fault::StaleState,
        PlantedBug::StarvedSession => {
            for session in run.target.sessions_of(0).await? {
                let _ = run.target.admin_call(AdminCall::Pause(&session)).await;
            }
            return Ok(());
        }
    };
    Ok(run.target.admin_call(AdminCall::Inject(fault)).await?)
}

/// Injects random faults until the run ends. Restarts come early in the warm-up, as a later one would hide a leak.
pub async fn inject_at_random(run: &Run, seed: u64) -> Result<(), Failure> {
    let target = &*run.target;
    let mut random = fastrand::Rng::with_seed(seed);
    let mut restarts: Vec<_> = target
        .outages()
        .iter()
        .copied()
        .filter(|outage| *outage != Outage::DroppedConnections)
        .collect();
    while run.is_running() {
        sleep(Duration::from_millis(random.u64(..200))).await;
        if let Some(&outage) = restarts
            .last()
            .filter(|_| run.started.elapsed() > run.warm_up() / (2 + restarts.len() as u32))
        {
            restarts.pop();
            run.run_outage(restart(run, outage)).await?;
            continue;
        }
        let (kind, admin_call) = match random.u8(..40) {
            0..12 => ("failed_row", AdminCall::Inject(Fault::FailedRow)),
            12..24 => (
                "failed_allocation",
                AdminCall::Inject(Fault::FailedAllocation),
            ),
            24..27 => ("pause_all", AdminCall::PauseAll),
            27 if target.outages().contains(&Outage::DroppedConnections) => {
                run.results.lock().fault("dropped_connections");
                run.run_outage(async {
                    let dropped = target.cause_outage(Outage::DroppedConnections).await;
                    target.admin_call(AdminCall::ResumeAll).await?;
                    dropped
                })
                .await?;
                continue;
            }
            _ => (
                "dispatch",
                AdminCall::SetDispatch(
                    [Dispatch::Batched, Dispatch::Serial, Dispatch::Streams][random.usize(..3)],
                ),
            ),
        };
        let update_pending = |change: fn(u64) -> u64| match (admin_call, &mut *run.results.lock()) {
            (AdminCall::Inject(Fault::FailedRow), results) => {
                results.pending_row_faults = change(results.pending_row_faults)
            }
            (AdminCall::Inject(_), results) => {
                results.pending_allocation_faults = change(results.pending_allocation_faults)
            }
            _ => {}
        };
        // A failure that hits a row past its end, or a park, reaches no call. The count is capped, so that
        // such failures do not pile up and excuse real ones.
        update_pending(|pending| (pending + 1).min(MAX_PENDING_FAULTS));
        match target.admin_call(admin_call).await {
            Ok(()) => run.results.lock().fault(kind),
            // A server may allow no faults, and an adapter no batching.
            Err(_) => update_pending(|pending| pending.saturating_sub(1)),
        }
        if matches!(admin_call, AdminCall::PauseAll) {
            sleep(Duration::from_millis(30)).await;
            target.admin_call(AdminCall::ResumeAll).await?;
        }
    }
    Ok(())
}

async fn restart(run: &Run, outage: Outage) -> Result<(), Failure> {
    if outage == Outage::Terminated {
        run.results.lock().fault("lost_device");
        run.target
            .admin_call(AdminCall::Inject(Fault::LostDevice))
            .await?;
        sleep(Duration::from_millis(100)).await;
    }
    run.results.lock().fault("restart");
    run.target.cause_outage(outage).await
}

/// Flips one bit of a snapshot's data, or cuts it short there.
pub fn corrupt(path: &Path, place: u64) -> std::io::Result<()> {
    let mut bytes = std::fs::read(path)?;
    let data = bytes
        .first_chunk()
        .map(|len| 8 + u64::from_le_bytes(*len) as usize)
        .filter(|data| *data < bytes.len());
    let data = data.ok_or(std::io::ErrorKind::UnexpectedEof)?;
    let at = data + (place / 16) as usize % (bytes.len() - data);
    match place % 16 {
        bit @ 0..8 => bytes[at] ^= 1 << bit,
        _ => bytes.truncate(at),
    }
    std::fs::write(path, bytes)
}
