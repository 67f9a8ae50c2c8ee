//! Experts on the CPU. Tokens are sorted by expert, so each expert's weights are read once.

use rayon::prelude::*;

use super::epilogue::{Gate, Register, Store};
use super::forward::{Loaded, Scratch, TASK_ROWS};
use super::linear::{PackInput, Part, input_stride, multiply};
use super::simd::{exp, max};
use crate::Program;
use crate::model::{Experts, Routing, padded};

/// One of a token's experts.
#[derive(Clone, Copy)]
struct Choice {
    expert: usize,
    weight: f32,
    /// Its row among the sorted ones.
    place: usize,
}

/// What the latest [`Experts`] chose and computed.
pub(super) struct Routes {
    chosen: usize,
    /// `[tokens, chosen]`, the best first.
    choices: Vec<Choice>,
    /// Each in sorted order.
    gated: Vec<f32>,
    outputs: Vec<f32>,
}

impl Routes {
    pub fn new(program: &Program, tokens: usize) -> Self {
        let widths = program.widths();
        let register = |width| vec![0.0; tokens * widths.chosen * width];
        Self {
            chosen: widths.chosen,
            choices: Vec::new(),
            gated: register(widths.expert),
            outputs: register(program.hidden_size),
        }
    }

    /// A token's routed values.
    pub fn sum(&self, token: usize, hidden: usize) -> Vec<f32> {
        let mut sums = vec![0.0; hidden];
        for choice in &self.choices[token * self.chosen..][..self.chosen] {
            sums.iter_mut()
                .zip(&self.outputs[choice.place * hidden..])
                .for_each(|(sum, value)| *sum += choice.weight * value);
        }
        sums
    }
}

fn choose(
    routing: Routing,
    scores: &[f32],
    weights: Option<&[f32]>,
) -> impl Iterator<Item = Choice> {
    let mut order: Vec<_> = (0..routing.experts).collect();
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let peak = max(scores);
    let share = move |expert: usize| exp(scores[expert] - peak);
    let counted = if routing.renormalises {
        routing.chosen
    } else {
        routing.experts
    };
    let total: f32 = order[..counted].iter().map(|&expert| share(expert)).sum();
    let choice = move |expert| Choice {
        expert,
        weight: share(expert) / total * weights.map_or(1.0, |weights| weights[expert]),
        place: 0,
    };
    order.into_iter().take(routing.chosen).map(choice)
}

impl Loaded {
    /// Returns how many distinct experts ran.
    pub(super) fn experts(&self, experts: &Experts, count: usize, scratch: &mut Scratch) -> usize {
        let routing = self.program.routing.expect("it has experts");
        let routes = &mut scratch.routes;
        let hidden = self.program.hidden_size;
        let size = self.program.matrices[experts.down.0].cols;
        let weights = experts.weights.map(|weights| &self.vectors[weights.0][..]);
        let scores = scratch
            .branch
            .par_chunks(padded(routing.experts))
            .take(count)
            .with_min_len(TASK_ROWS);
        routes.choices = scores
            .flat_map_iter(|scores| choose(routing, &scores[..routing.experts], weights))
            .collect();

        let mut order: Vec<_> = (0..routes.choices.len()).collect();
        order.sort_by_key(|&index| routes.choices[index].expert);
        (0..)
            .zip(&order)
            .for_each(|(place, &index)| routes.choices[index].place = place);
        let runs = order.chunk_by(|&a, &b| routes.choices[a].expert == routes.choices[b].expert);
        let runs: Vec<_> = runs
            .map(|run| (routes.choices[run[0]], run.len()))
            .collect();
        let parts = |rows: usize| -> Vec<_> {
            let part = |&(Choice { expert, place, .. }, len)| Part {
                tokens: place..place + len,
                rows: expert * rows..(expert + 1) * rows,
            };
            runs.iter().map(part).collect()
        };

        let norm = Some((&self.vectors[experts.norm.gain.0][..], experts.norm.eps));
        let inputs = scratch
            .inputs
            .par_chunks_mut(input_stride(hidden))
            .zip(&order)
            .with_min_len(TASK_ROWS);
        inputs.for_each(|(words, index)| {
            let values = &scratch.residual[index / routing.chosen * hidden..][..hidden];
            self.isa.run(PackInput {
                values,
                norm,
                coding: self.matrices[experts.up.0].coding,
                words,
            });
        });
        let gate = Gate(
            Register::new(&mut routes.gated, size),
            experts.activation.coefficients(),
        );
        multiply(
            self.isa,
            &self.matrices[experts.up.0],
            &scratch.inputs,
            &parts(2 * size),
            &gate,
        );

        let inputs = scratch
            .inputs
            .par_chunks_mut(input_stride(size))
            .zip(routes.gated[..order.len() * size].par_chunks(size));
        inputs.with_min_len(TASK_ROWS).for_each(|(words, values)| {
            self.isa.run(PackInput {
                values,
                norm: None,
                coding: self.matrices[experts.down.0].coding,
                words,
            })
        });
        let store = Store(Register::new(&mut routes.outputs, hidden));
        multiply(
            self.isa,
            &self.matrices[experts.down.0],
            &scratch.inputs,
            &parts(hidden),
            &store,
        );
        runs.len()
    }
}
