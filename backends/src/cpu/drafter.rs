//! Runs a drafter's passes, with the operations that only drafters have.

use super::forward::{LoadedModel, Pass, Workspace};
use super::sample::uniform_noise;
use crate::backend::Batch;
use crate::model::{Drafter, STATE_RING, Tap, ValueId};
use crate::plan::Convolution;
use crate::{Logprob, SampledToken};

impl LoadedModel {
    /// Makes the batch's drafts, and leaves them where its tokens are read from.
    pub fn draft(&self, batch: &Batch<'_>, workspace: &mut Workspace) -> Vec<Option<SampledToken>> {
        let mut drafts = Vec::new();
        for batch in &batch.draft_passes {
            self.forward(batch, workspace);
            let pass = Pass {
                loaded: self,
                batch,
                workspace,
            };
            let mut sampled = pass.sample();
            if let Some(drafter) = self
                .program
                .drafter
                .filter(|drafter| drafter.candidates() > 0)
            {
                pass.pick_drafts(&drafter, &mut sampled);
            }
            drafts.append(&mut sampled);
        }
        drafts
    }
}

impl Pass<'_> {
    pub(super) fn tap(&mut self, op: Tap, output: ValueId) {
        self.write_rows(output, |pass, token, joined| {
            let input = pass.input(op.input).row(token);
            joined[op.index * input.len()..][..input.len()].copy_from_slice(input);
        });
    }

    pub(super) fn block_conv(
        &mut self,
        Convolution {
            op,
            norm,
            residual,
            output,
        }: Convolution,
    ) {
        self.write_rows(output, |pass, token, output| {
            let width = output.len();
            if residual.is_none() {
                output.fill(0.0);
            }
            for back in 0..op.size.min(pass.batch.tokens[token].block_offset + 1) {
                let mut input = pass.input(op.input).row(token - back)[..width].to_vec();
                if let Some(norm) = norm {
                    pass.loaded.rms_norm(norm, &mut input);
                }
                let first = (op.side * op.size + back) * width;
                let base = &pass.loaded.vectors[op.base.0][first..];
                let kernels = &pass.input(op.kernels).row(token)[first / op.group..];
                for (column, sum) in output.iter_mut().enumerate() {
                    *sum += (base[column] + kernels[column / op.group]) * input[column];
                }
            }
        });
    }

    /// Calls `access` with the state that lies `back` rows before `row` in its ring.
    fn with_state(&self, row: u32, back: usize, access: impl FnOnce(&mut [f32])) {
        let width = self.loaded.program.state_width();
        let mut ring = self.loaded.states[row as usize / STATE_RING]
            .lock()
            .expect("no panic holds this lock");
        ring.resize(STATE_RING * width, 0.0);
        access(&mut ring[(row as usize + STATE_RING - back) % STATE_RING * width..][..width]);
    }

    pub(super) fn save_state(&self, input: ValueId) {
        for (index, token) in self.batch.tokens.iter().enumerate() {
            if let Some(row) = token.state_row {
                self.with_state(row, 0, |state| {
                    state.copy_from_slice(&self.input(input).row(index)[..state.len()])
                });
            }
        }
    }

    pub(super) fn load_state(&mut self, output: ValueId) {
        self.write_rows(output, |pass, token, output| {
            let row = pass.batch.tokens[token]
                .state_row
                .expect("a draft fits the ring");
            pass.with_state(row, 1, |state| output.copy_from_slice(state));
        });
    }

    /// Replaces each sample by one of its row's likeliest tokens, as [`Drafter::token_offsets`] and [`Drafter::selector`] say.
    fn pick_drafts(&self, drafter: &Drafter, sampled: &mut [Option<SampledToken>]) {
        let loaded = self.loaded;
        let mut before = 0;
        for (sample, sampled) in self.batch.samples.iter().zip(sampled) {
            let offset = self.batch.tokens[sample.token].block_offset;
            if offset == drafter.first_row() {
                before = self.token_id(sample.token - offset);
            }
            let Some(sampled) = sampled else {
                before = 0;
                continue;
            };
            if let Some(offsets) = drafter.token_offsets {
                for Logprob { token, .. } in &mut sampled.top {
                    let mapped =
                        (*token as f32 + loaded.vectors[offsets.0][*token as usize]) as u32;
                    *token = mapped.min(loaded.program.vocab_size as u32 - 1);
                }
            }
            let score = |candidate: &Logprob| {
                let mut score = candidate.logprob;
                if let Some(selector) = drafter.selector {
                    let [predecessor, successor] = [
                        (selector.predecessors, before),
                        (selector.successors, candidate.token),
                    ]
                    .map(|(table, token)| {
                        let mut row = vec![0.0; loaded.program.matrices[table.0].cols];
                        loaded.matrices[table.0].read_row(token as usize, 0, 1.0, &mut row);
                        row
                    });
                    let factors = predecessor
                        .iter()
                        .zip(successor)
                        .zip(self.input(selector.projected).row(sample.token));
                    score += factors.map(|((a, b), c)| a * b * c).sum::<f32>();
                }
                // This is the sampler's race, in logarithms.
                let waiting_time = -(-uniform_noise(sample.noise_key, candidate.token)).ln_1p();
                score - sample.params.temperature * waiting_time.ln()
            };
            let scored = sampled.top[..drafter.candidates()]
                .iter()
                .map(|candidate| (score(candidate), *candidate));
            sampled.chosen = scored
                .max_by(|a, b| a.0.total_cmp(&b.0))
                .expect("it has candidates")
                .1;
            before = sampled.chosen.token;
            self.set_result(sample.token, before);
        }
    }
}
