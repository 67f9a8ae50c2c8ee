//! A mixture of experts on the CPU. Tokens are sorted by expert, so each expert's weights are read once.
//!
//! A slot is one of a token's top k experts.

use std::ops::Range;

use rayon::prelude::*;

use super::epilogue::{Biased, Gate, OutputRows, Store};
use super::forward::{Pass, TASK_ROWS};
use super::linear::{Part, multiply};
use super::simd::{exp, max};
use crate::model::{MoeId, Routing, ValueId, VectorId};
use crate::plan::{Experts, RoutedTerm};

#[derive(Clone, Copy)]
struct Slot {
    expert: usize,
    weight: f32,
    /// Its row in the experts' inputs and outputs, which are sorted by expert.
    row: usize,
}

pub(super) struct Routes {
    /// `[tokens, top_k]`, with each token's best expert first.
    slots: Vec<Slot>,
    /// The token and the expert of each sorted row.
    tokens: Vec<usize>,
    experts: Vec<usize>,
    /// Each expert that has any tokens, and its rows.
    runs: Vec<(usize, Range<usize>)>,
}

impl Routes {
    /// The products with a matrix that has this many rows for each expert.
    fn parts(&self, rows_per_expert: usize) -> Vec<Part> {
        let part = |(expert, rows): &(usize, Range<usize>)| Part {
            tokens: rows.clone(),
            rows: expert * rows_per_expert..(expert + 1) * rows_per_expert,
        };
        self.runs.iter().map(part).collect()
    }
}

fn top_k(routing: Routing, scores: Vec<f32>, scales: Option<&[f32]>) -> impl Iterator<Item = Slot> {
    let mut ranking: Vec<_> = (0..routing.num_experts).collect();
    ranking.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let max_score = max(&scores);
    let exp_score = move |expert: usize| exp(scores[expert] - max_score);
    let softmax_len = if routing.renormalize {
        routing.top_k
    } else {
        routing.num_experts
    };
    let sum_exp: f32 = ranking[..softmax_len]
        .iter()
        .map(|&expert| exp_score(expert))
        .sum();
    ranking
        .into_iter()
        .take(routing.top_k)
        .map(move |expert| Slot {
            expert,
            weight: exp_score(expert) / sum_exp * scales.map_or(1.0, |scales| scales[expert]),
            row: 0,
        })
}

impl Pass<'_> {
    /// Returns how many distinct experts were chosen.
    pub(super) fn route(&mut self, scores: ValueId, moe: MoeId, routes: ValueId) -> usize {
        let moe = self.loaded.program.moes[moe.0];
        let routing = moe.routing;
        let scales = moe
            .expert_scales
            .map(|scales| &self.loaded.vectors[scales.0][..]);
        let biases = moe
            .biases
            .map_or(&[][..], |biases| &self.loaded.vectors[biases.router.0]);
        let scores = self.input(scores);
        let tokens = (0..self.batch.tokens.len())
            .into_par_iter()
            .with_min_len(TASK_ROWS);
        let mut slots: Vec<_> = tokens
            .flat_map_iter(|token| {
                let mut scores = scores.row(token)[..routing.num_experts].to_vec();
                for (score, bias) in scores.iter_mut().zip(biases) {
                    *score += bias;
                }
                top_k(routing, scores, scales)
            })
            .collect();

        let mut sorted: Vec<_> = (0..slots.len()).collect();
        sorted.sort_by_key(|&slot| slots[slot].expert);
        let mut runs: Vec<(usize, Range<usize>)> = Vec::new();
        for (row, &slot) in sorted.iter().enumerate() {
            slots[slot].row = row;
            match runs.last_mut() {
                Some((expert, rows)) if *expert == slots[slot].expert => rows.end += 1,
                _ => runs.push((slots[slot].expert, row..row + 1)),
            }
        }
        let distinct_experts = runs.len();
        let tokens = sorted.iter().map(|slot| slot / routing.top_k).collect();
        self.workspace.routes.insert(
            self.loaded.plan.value(routes).buffer,
            Routes {
                experts: sorted.iter().map(|&slot| slots[slot].expert).collect(),
                slots,
                tokens,
                runs,
            },
        );
        distinct_experts
    }

    pub(super) fn experts(&mut self, op: Experts) {
        let loaded = self.loaded;
        let moe = loaded.program.moes[op.moe.0];
        let routes_buffer = loaded.plan.value(op.routes).buffer;
        let routes = self
            .workspace
            .routes
            .remove(&routes_buffer)
            .expect("the routing has run");
        let rows = routes.tokens.len();
        let vector = |id: Option<VectorId>| id.map_or(&[][..], |id| &loaded.vectors[id.0]);

        self.pack_inputs(op.input.value, op.input.norm, moe.gate_up, rows, |row| {
            routes.tokens[row]
        });
        self.write(op.intermediate, |pass, output, width| {
            let epilogue = Biased {
                biases: vector(moe.biases.map(|biases| biases.gate_up)),
                features: 2 * width,
                experts: &routes.experts,
                limit: moe.biases.map(|biases| biases.limit),
                then: Gate(
                    OutputRows::new(output, width),
                    moe.activation.coefficients(),
                ),
            };
            multiply(
                loaded.isa,
                &loaded.matrices[moe.gate_up.0],
                &pass.workspace.packed_inputs,
                &routes.parts(2 * width),
                &epilogue,
            );
        });

        self.pack_inputs(op.intermediate, None, moe.down, rows, |row| row);
        self.write(op.output, |pass, output, width| {
            let epilogue = Biased {
                biases: vector(moe.biases.map(|biases| biases.down)),
                features: width,
                experts: &routes.experts,
                limit: None,
                then: Store(OutputRows::new(output, width), 0),
            };
            multiply(
                loaded.isa,
                &loaded.matrices[moe.down.0],
                &pass.workspace.packed_inputs,
                &routes.parts(width),
                &epilogue,
            );
        });
        self.workspace.routes.insert(routes_buffer, routes);
    }

    /// The weighted sum of one token's expert outputs, from its best expert down.
    pub(super) fn sum_expert_outputs(&self, term: RoutedTerm, token: usize) -> Vec<f32> {
        let plan = &self.loaded.plan;
        let top_k = self.loaded.program.moes[term.moe.0].routing.top_k;
        let routes = &self.workspace.routes[&plan.value(term.routes).buffer];
        let outputs = self.input(term.expert_outputs);
        let mut sums = vec![0.0; plan.value(term.expert_outputs).stride];
        for slot in &routes.slots[token * top_k..][..top_k] {
            for (sum, value) in sums.iter_mut().zip(outputs.row(slot.row)) {
                *sum += slot.weight * value;
            }
        }
        sums
    }
}
