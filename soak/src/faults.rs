//! The faults that strike the whole target, and the bugs that can be planted in it.

use std::path::Path;
use std::time::Duration;

use actorlm::{Dispatch, Fault};
use tokio::time::sleep;

use crate::Failure;
use crate::run::Run;
use crate::target::{Order, Outage};

/// The most failures of one kind that may be on their way to callers.
const MAX_OWED: u64 = 32;

/// Bugs that each break one promise.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Plant {
    FlippedKvBit,
    SwappedPages,
    LeakedPage,
    LostToken,
    StarvedSession,
}

/// Plants the bug again and again, as one may land where nothing reads it.
pub async fn plant(run: &Run, bug: Plant) -> Result<(), Failure> {
    while run.goes_on() && run.ledger.lock().violations.is_empty() {
        sleep(Duration::from_millis(50)).await;
        let fault = match bug {
            Plant::FlippedKvBit => Fault::FlippedKvBit,
            Plant::SwappedPages => Fault::SwappedPages,
            Plant::LeakedPage => Fault::LeakedPage,
            Plant::LostToken => Fault::LostToken,
            Plant::StarvedSession => {
                for session in run.target.sessions_of(0).await? {
                    let _ = run.target.order(Order::Pause(&session)).await;
                }
                continue;
            }
        };
        run.target.order(Order::Inject(fault)).await?;
    }
    run.end();
    Ok(())
}

/// Restarts come early in the warm-up, as a later one would hide a leak.
pub async fn strike(run: &Run, seed: u64) -> Result<(), Failure> {
    let target = &*run.target;
    let mut random = fastrand::Rng::with_seed(seed);
    let mut restarts: Vec<_> = target
        .outages()
        .iter()
        .copied()
        .filter(|outage| *outage != Outage::DroppedConnections)
        .collect();
    while run.goes_on() {
        sleep(Duration::from_millis(random.u64(..200))).await;
        if let Some(&outage) = restarts
            .last()
            .filter(|_| run.started.elapsed() > run.warm_up() / (2 + restarts.len() as u32))
        {
            restarts.pop();
            run.disturb(restart(run, outage)).await?;
            continue;
        }
        let (kind, order) = match random.u8(..40) {
            0..12 => ("failed_row", Order::Inject(Fault::FailedRow)),
            12..24 => ("failed_allocation", Order::Inject(Fault::FailedAllocation)),
            24..27 => ("pause_all", Order::PauseAll),
            27 if target.outages().contains(&Outage::DroppedConnections) => {
                run.ledger.lock().fault("dropped_connections");
                run.disturb(async {
                    target
                        .suffer(Outage::DroppedConnections)
                        .await
                        .and(Ok(target.order(Order::ResumeAll).await?))
                })
                .await?;
                continue;
            }
            _ => (
                "dispatch",
                Order::SetDispatch(
                    [Dispatch::Batched, Dispatch::Serial, Dispatch::Streams][random.usize(..3)],
                ),
            ),
        };
        let owe = |change: fn(u64) -> u64| match (order, &mut *run.ledger.lock()) {
            (Order::Inject(Fault::FailedRow), ledger) => {
                ledger.owed_rows = change(ledger.owed_rows)
            }
            (Order::Inject(_), ledger) => ledger.owed_allocations = change(ledger.owed_allocations),
            _ => {}
        };
        // A failure that hits a row past its end, or a park, reaches no call. Such debts must not pile up into excuses.
        owe(|owed| (owed + 1).min(MAX_OWED));
        match target.order(order).await {
            Ok(()) => run.ledger.lock().fault(kind),
            // A server may allow no faults, and an adapter no batching.
            Err(_) => owe(|owed| owed.saturating_sub(1)),
        }
        if matches!(order, Order::PauseAll) {
            sleep(Duration::from_millis(30)).await;
            target.order(Order::ResumeAll).await?;
        }
    }
    Ok(())
}

async fn restart(run: &Run, outage: Outage) -> Result<(), Failure> {
    if outage == Outage::Terminated {
        run.ledger.lock().fault("lost_device");
        run.target.order(Order::Inject(Fault::LostDevice)).await?;
        sleep(Duration::from_millis(100)).await;
    }
    run.ledger.lock().fault("restart");
    run.target.suffer(outage).await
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
