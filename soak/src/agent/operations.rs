//! How an agent performs each operation, and what each may leave of the history.

use std::time::{Duration, Instant};

use actorlm::serve::proto::actorlm::Sampling;
use futures_util::StreamExt;

use super::{Agent, AgentError, PossibleHistory, exactly};
use crate::results::Check;
use crate::target::{AdminCall, CallError, Cause, Origin, Prompt};
use crate::workload::{Op, SamplingPreset, SessionFault};

/// How long a stall or a pause lasts.
const HOLD: Duration = Duration::from_millis(100);

impl Agent {
    /// Notes that the history is `tokens` from now on, also after a restart.
    fn acknowledge(&mut self, tokens: Vec<u32>) {
        self.possible = vec![exactly(tokens)];
        self.unacknowledged.clear();
    }

    fn fault(&self, kind: &'static str) {
        self.run.results.lock().fault(kind);
    }

    pub(super) async fn apply(&mut self, op: &Op) -> Result<(), AgentError> {
        let run = self.run.clone();
        let session = self.session.clone();
        let target = &*run.target;
        let file = format!("soak-{}", self.index);
        match op {
            Op::Open => {
                self.session.clear();
                self.history.clear();
                self.acknowledge(Vec::new());
                if !session.is_empty() {
                    self.call(|| target.close(&session)).await?;
                }
                self.session = self.call(|| target.open(self.index, Origin::Empty)).await?;
            }
            Op::Append { text, timeout } => {
                self.append(text.tokens(run.vocab_size), *timeout).await?
            }
            Op::Generate {
                text,
                style,
                max_tokens,
                fault,
            } => {
                let tokens = text.tokens(run.vocab_size);
                self.generate(
                    Prompt::Tokens(tokens.clone()),
                    &tokens,
                    *style,
                    *max_tokens,
                    *fault,
                )
                .await?
            }
            Op::Look {
                picture,
                style,
                max_tokens,
            } => {
                if let Some((image, tokens)) = run
                    .pictures
                    .get(*picture)
                    .filter(|_| self.history.is_empty())
                {
                    self.picture = Some(*picture);
                    self.generate(Prompt::Picture(image), tokens, *style, *max_tokens, None)
                        .await?
                }
            }
            Op::Rewind { percent } => {
                let len = self.history.len() * usize::from(*percent.min(&100)) / 100;
                // A picture's prompt stays whole.
                let least = self.picture_in(&self.history).map_or(0, |(_, len)| len);
                let kept = self.history[..len.max(least)].to_vec();
                self.possible.push(exactly(kept.clone()));
                self.call(|| target.rewind(&session, kept.len())).await?;
                self.acknowledge(kept);
            }
            Op::Fork => self.move_to(|| Origin::Fork(&session)).await?,
            Op::Reload if run.has_snapshots => {
                self.call(|| target.save(&session, &file)).await?;
                self.move_to(|| Origin::Snapshot(&file)).await?;
                self.call(|| target.delete_snapshot(&file)).await?;
            }
            Op::Reload => {}
            Op::LoadCorrupt { place } => {
                if let Some(path) = target.snapshot_path(&file) {
                    self.call(|| target.save(&session, &file)).await?;
                    crate::faults::corrupt(&path, *place).map_err(|cause| {
                        AgentError::Violated(
                            Check::History,
                            format!("its snapshot cannot be read: {cause}"),
                        )
                    })?;
                    self.fault("corrupt_snapshot");
                    must_refuse(
                        self.call(|| target.open(self.index, Origin::Snapshot(&file)))
                            .await,
                        Cause::Storage,
                        "a corrupt snapshot",
                    )?;
                }
            }
            Op::BadRequest => {
                self.fault("bad_request");
                let undefined = Sampling {
                    temperature: Some(f32::NAN),
                    ..Sampling::default()
                };
                must_refuse(
                    self.call(|| target.append(&session, vec![0, u32::MAX]))
                        .await,
                    Cause::Invalid,
                    "an unknown token",
                )?;
                must_refuse(
                    self.call(|| {
                        target.generate(&session, Prompt::Tokens(vec![0]), undefined.clone())
                    })
                    .await,
                    Cause::Invalid,
                    "a temperature of NaN",
                )?;
                must_refuse(
                    self.call(|| target.rewind(&session, self.history.len() + 1))
                        .await,
                    Cause::Invalid,
                    "a rewind past the end",
                )?;
            }
            Op::InjectFault { fault } => self.inject_fault(*fault).await?,
            Op::Idle { millis } => tokio::time::sleep(Duration::from_millis(*millis)).await,
        }
        Ok(())
    }

    async fn move_to<'a>(&mut self, origin: impl Fn() -> Origin<'a>) -> Result<(), AgentError> {
        let run = self.run.clone();
        let new = self.call(|| run.target.open(self.index, origin())).await?;
        let old = std::mem::replace(&mut self.session, new);
        self.acknowledge(self.history.clone());
        // The old one writes to any page that the two share, which must not reach the new one.
        let written = self.call(|| run.target.append(&old, vec![0, 0])).await;
        self.call(|| run.target.close(&old)).await.and(written)
    }

    async fn append(&mut self, tokens: Vec<u32>, timeout: Option<u64>) -> Result<(), AgentError> {
        let whole = [&self.history[..], &tokens].concat();
        self.possible.push(exactly(whole.clone()));
        // Nothing tells when a server has seen that a client gave up.
        let timeout = timeout
            .filter(|_| !self.run.target.is_remote())
            .map_or(Duration::MAX, Duration::from_micros);
        match tokio::time::timeout(
            timeout,
            self.call(|| self.run.target.append(&self.session, tokens.clone())),
        )
        .await
        {
            Ok(appended) => {
                appended?;
                self.acknowledge(whole);
                Ok(())
            }
            Err(_) => {
                self.fault("abandoned_append");
                self.unacknowledged.extend(self.possible.pop());
                Ok(())
            }
        }
    }

    async fn inject_fault(&mut self, fault: SessionFault) -> Result<(), AgentError> {
        let session = &self.session;
        let (kind, admin_calls): (_, &[AdminCall<'_>]) = match fault {
            SessionFault::Panic => ("panic", &[AdminCall::Panic(session)]),
            SessionFault::Kill => ("kill", &[AdminCall::Kill(session)]),
            SessionFault::Park => ("park", &[AdminCall::Park(session)]),
            SessionFault::Cancel => ("cancel", &[AdminCall::Cancel(session)]),
            SessionFault::Pause => (
                "pause",
                &[AdminCall::Pause(session), AdminCall::Resume(session)],
            ),
            SessionFault::Stall => ("stall", &[]),
            SessionFault::HangUp => ("hang_up", &[]),
        };
        self.fault(kind);
        self.was_killed |= matches!(fault, SessionFault::Panic | SessionFault::Kill);
        for (index, admin_call) in admin_calls.iter().enumerate() {
            if index > 0 {
                tokio::time::sleep(HOLD).await;
            }
            match self.call(|| self.run.target.admin_call(*admin_call)).await {
                // The steps of a reply that was just dropped may still be on the device.
                Err(AgentError::Call(CallError {
                    cause: Cause::Busy, ..
                })) if fault == SessionFault::Park => {}
                outcome => outcome?,
            }
        }
        if fault == SessionFault::Stall {
            tokio::time::sleep(HOLD).await;
        }
        Ok(())
    }

    /// `tokens` are what the prompt adds to the history.
    async fn generate(
        &mut self,
        prompt: Prompt,
        tokens: &[u32],
        style: SamplingPreset,
        max_tokens: u32,
        fault: Option<(SessionFault, usize)>,
    ) -> Result<(), AgentError> {
        let run = self.run.clone();
        let mut since = Instant::now();
        let slack = if run.target.is_remote() {
            max_tokens as usize
        } else {
            0
        };
        self.possible.push(PossibleHistory {
            tokens: [&self.history[..], tokens].concat(),
            unseen: slack,
        });
        let mut reply = self
            .call(|| {
                run.target
                    .generate(&self.session, prompt.clone(), style.sampling(max_tokens))
            })
            .await?;
        loop {
            if let Some((fault, _)) = fault.filter(|(_, after)| *after == self.generated.len()) {
                self.inject_fault(fault).await?;
                since = Instant::now();
                if fault == SessionFault::HangUp {
                    // A server may have met an injected failure that this client never saw, and undone the reply.
                    self.unacknowledged.push(self.possible[0].clone());
                    self.possible.drain(..usize::from(slack == 0));
                    return Ok(());
                }
            }
            let Some(token) = self.with_timeout(reply.next()).await?.transpose()? else {
                break;
            };
            let waited = since.elapsed();
            since = Instant::now();
            let is_first = self.generated.is_empty();
            run.results.lock().count(|counters| {
                counters.tokens += 1;
                if is_first {
                    &mut counters.first_token
                } else {
                    &mut counters.between_tokens
                }
                .record(waited);
            });
            self.generated.push(token);
            self.possible[1].tokens.push(token.id);
        }
        let is_cancelled =
            matches!(fault, Some((SessionFault::Cancel, _))) || run.had_outage_since(self.epoch);
        if self.generated.len() != max_tokens as usize && !is_cancelled {
            return Err(AgentError::Violated(
                Check::History,
                format!(
                    "a reply of {max_tokens} tokens ended after {}",
                    self.generated.len()
                ),
            ));
        }
        self.acknowledge(self.possible[1].tokens.clone());
        Ok(())
    }
}

fn must_refuse<T>(
    outcome: Result<T, AgentError>,
    cause: Cause,
    what: &str,
) -> Result<(), AgentError> {
    match outcome {
        Ok(_) => Err(AgentError::Violated(
            Check::Isolation,
            format!("{what} was accepted"),
        )),
        Err(AgentError::Call(call_error)) if call_error.cause == cause => Ok(()),
        Err(error) => Err(error),
    }
}
