//! What the agents did, and the check of their generations against lone replays.

use std::fmt;

use actorlm::{Error, Piece, Runtime, Sampling};

/// A generation, with all that is needed to run it again.
pub struct Record {
    pub agent: usize,
    pub history: Vec<u32>,
    pub sampling: Sampling,
    pub pieces: Vec<Piece>,
}

#[derive(Default, serde::Serialize)]
pub struct Summary {
    pub operations: u64,
    /// Cancels, stalls, bad requests, forced parks, panics and kills.
    pub faults: u64,
    /// Generations that were replayed alone.
    pub compared: u64,
    pub violations: u64,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            operations,
            faults,
            compared,
            violations,
        } = self;
        write!(
            f,
            "{operations} operations, {faults} faults, {compared} compared, {violations} violations"
        )
    }
}

#[derive(Default)]
pub struct Ledger {
    pub summary: Summary,
    pub records: Vec<Record>,
}

impl Ledger {
    pub fn violation(&mut self, what: fmt::Arguments<'_>) {
        self.summary.violations += 1;
        eprintln!("violation: {what}");
    }

    pub fn absorb(&mut self, other: Self) {
        self.summary.operations += other.summary.operations;
        self.summary.faults += other.summary.faults;
        self.summary.violations += other.summary.violations;
        self.records.extend(other.records);
    }

    /// Runs each record again with the runtime to itself, and compares the bits of its logits.
    pub async fn replay(&mut self, runtime: &Runtime) -> Result<(), Error> {
        for Record {
            agent,
            history,
            sampling,
            pieces,
        } in std::mem::take(&mut self.records)
        {
            let reply = runtime
                .spawn()
                .await?
                .complete(&history, sampling.clone().max_tokens(pieces.len()))
                .await?;
            let bits = |pieces: &[Piece]| {
                pieces
                    .iter()
                    .map(|piece| (piece.token, piece.logits_digest))
                    .collect::<Vec<_>>()
            };
            self.summary.compared += 1;
            if bits(&reply.finish().await?.pieces) != bits(&pieces) {
                self.violation(format_args!(
                    "agent {agent} got other bits than a lone run of {history:?} with {sampling:?}"
                ));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn one_changed_bit_is_a_violation() {
        let runtime = Runtime::builder("../tests/fixtures/tiny-bf16")
            .device(actorlm::Device::Cpu)
            .start()
            .await
            .unwrap();
        let (history, sampling) = (vec![5, 6], Sampling::greedy().max_tokens(4));
        let reply = runtime
            .spawn()
            .await
            .unwrap()
            .complete(&history, sampling.clone())
            .await
            .unwrap();
        let (pieces, mut ledger) = (reply.finish().await.unwrap().pieces, Ledger::default());
        for flip in [0, 1] {
            let mut pieces = pieces.clone();
            pieces[2].logits_digest ^= flip;
            ledger.records.push(Record {
                agent: 0,
                history: history.clone(),
                sampling: sampling.clone(),
                pieces,
            });
        }
        ledger.replay(&runtime).await.unwrap();
        assert_eq!((ledger.summary.compared, ledger.summary.violations), (2, 1));
    }
}
