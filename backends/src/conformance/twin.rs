//! Each operation in plain burn and f32, over a whole sequence with no pages: slow and evident.

use burn_flex::Flex;
use burn_tensor::activation::{log_softmax, silu, softmax};
use burn_tensor::{Int, Tensor, TensorData, s};

use crate::model::codec::{Scale, spread};
use crate::model::*;
use crate::threads::Threads;

/// `[tokens, width]`, or `[rows, cols]` for a weight.
type Matrix = Tensor<Flex, 2>;

fn matrix(values: Vec<f32>, rows: usize) -> Matrix {
    let shape = [rows, values.len() / rows];
    Tensor::from_data(TensorData::new(values, shape), &Default::default())
}

fn values(matrix: &Matrix) -> Vec<f32> {
    matrix.to_data().into_vec().unwrap()
}

struct Twin<'a> {
    program: &'a Program,
    weights: Vec<Matrix>,
    /// Each `[1, len]`.
    vectors: Vec<Matrix>,
}

/// The log-probabilities after each token, as `[tokens, vocab_size]`.
pub(super) fn logprobs(model: &Model, tokens: &[u32]) -> Vec<f32> {
    let threads = Threads::start(Some(1)).unwrap();
    let weights = model.load_matrices(
        &threads.pool,
        &|_, _| (),
        &mut Default::default(),
        |shape, stored| {
            let decode = |row: &[u32]| -> Vec<f32> {
                match shape.coding {
                    Some(coding) => coding.decode(row, shape.cols).collect(),
                    None => bytemuck::cast_slice::<_, half::bf16>(row)
                        .iter()
                        .map(|&value| value.into())
                        .collect(),
                }
            };
            Ok(matrix(
                stored
                    .chunks(shape.row_words())
                    .take(shape.rows())
                    .flat_map(decode)
                    .collect(),
                shape.rows(),
            ))
        },
    );
    let vectors = model
        .load_vectors()
        .unwrap()
        .into_iter()
        .map(|vector| matrix(vector, 1));
    let twin = Twin {
        program: &model.program,
        weights: weights.unwrap(),
        vectors: vectors.collect(),
    };
    values(&log_softmax(twin.logits(tokens), 1))
}

fn firsts(pairs: &Matrix) -> Matrix {
    pairs.clone().slice(s![.., 0..;2])
}

fn seconds(pairs: &Matrix) -> Matrix {
    pairs.clone().slice(s![.., 1..;2])
}

fn unit(values: Matrix, eps: f32) -> Matrix {
    values.clone() / (values.square().mean_dim(1) + eps).sqrt()
}

fn activate(activation: Activation, x: Matrix) -> Matrix {
    let inner = (x.clone() + x.clone().square() * x.clone() * 0.044_715)
        * (2.0 / std::f32::consts::PI).sqrt();
    match activation {
        Activation::Silu => silu(x),
        Activation::Gelu => x * 0.5 * (inner.tanh() + 1.0),
    }
}

impl Twin<'_> {
    fn vector(&self, id: VectorId) -> Matrix {
        self.vectors[id.0].clone()
    }

    fn norm(&self, norm: impl Into<Option<Norm>>, values: &Matrix) -> Matrix {
        norm.into().map_or(values.clone(), |norm| {
            unit(values.clone(), norm.eps) * self.vector(norm.gain)
        })
    }

    fn logits(&self, tokens: &[u32]) -> Matrix {
        let ids = TensorData::new(tokens.iter().map(|&id| id as i32).collect(), [tokens.len()]);
        let rows = |table: MatrixId| {
            self.weights[table.0].clone().select(
                0,
                Tensor::<Flex, 1, Int>::from_data(ids.clone(), &Default::default()),
            )
        };
        let [
            mut residual,
            mut branch,
            mut projected,
            mut attended,
            mut gated,
            mut routed,
            mut logits,
        ] = [(); 7].map(|()| matrix(vec![0.0], 1));
        let mut heads = Vec::new();
        for op in &self.program.ops {
            match *op {
                Op::Embed { table, scale } => residual = rows(table) * scale,
                Op::Heads { layer } => heads.push(self.heads(layer, &branch)),
                Op::Attention { layer } => attended = attend(&self.program.layers[layer], &heads),
                Op::Experts(experts) => routed = self.experts(&experts, &branch, &residual),
                Op::Softcap(cap) => logits = (logits / cap).tanh() * cap,
                Op::Merge(merge) => {
                    let terms = match merge.terms {
                        Terms::Branch => branch.clone(),
                        Terms::Routed => routed.clone(),
                        Terms::Both(first, second) => {
                            self.norm(first, &branch) + self.norm(second, &routed)
                        }
                    };
                    residual = (residual + self.norm(merge.norm, &terms))
                        * merge
                            .scale
                            .map_or(matrix(vec![1.0], 1), |scale| self.vector(scale));
                }
                Op::Inject(inject) => {
                    let own =
                        |all: Matrix| all.narrow(1, inject.layer * inject.width, inject.width);
                    let input = self.norm(inject.norm, &own(projected.clone()))
                        + own(rows(inject.table)) * inject.scale;
                    gated = activate(inject.activation, branch.clone()) * input;
                }
                Op::Linear(linear) => {
                    let input = match linear.prologue {
                        Prologue::Attended => attended.clone(),
                        Prologue::Gated => gated.clone(),
                        Prologue::Residual(norm) => self.norm(norm, &residual),
                    };
                    let out = input.matmul(self.weights[linear.weight.0].clone().transpose());
                    match linear.epilogue {
                        Epilogue::Qkv { layer } => heads.push(self.heads(layer, &out)),
                        Epilogue::Residual => residual = residual + out,
                        Epilogue::Gate(activation) => {
                            gated = activate(activation, firsts(&out)) * seconds(&out)
                        }
                        Epilogue::Branch => branch = out,
                        Epilogue::Projected => projected = out,
                        Epilogue::Logits => logits = out,
                    }
                }
            }
        }
        logits
    }

    /// A layer's queries, keys and values, head by head, as attention sees them.
    fn heads(&self, layer: usize, all: &Matrix) -> Vec<Matrix> {
        let attention = &self.program.layers[layer];
        let dtype = self.program.kv.dtype;
        let tokens = all.dims()[0];
        let heads = attention.heads;
        let mut turns = Vec::new();
        (0..tokens).for_each(|position| {
            self.program.ropes[attention.rope].extend_turns(position, &mut turns)
        });
        let turns = matrix(turns, tokens);
        let all = attention
            .bias
            .map_or(all.clone(), |bias| all.clone() + self.vector(bias));
        let head = |index: usize| {
            let is_query = index < heads.query;
            let is_value = index >= heads.query + heads.kv;
            let mut head = all.clone().narrow(1, index * heads.dim, heads.dim);
            match attention.norm {
                Some(norm) if !is_value => {
                    head = unit(head, norm.eps)
                        * self.vector(norm.gain).narrow(
                            1,
                            usize::from(!is_query) * heads.dim,
                            heads.dim,
                        )
                }
                Some(norm) if attention.norms_values => head = unit(head, norm.eps),
                _ => {}
            }
            if !is_value {
                let x = firsts(&head);
                let y = seconds(&head);
                let cos = firsts(&turns);
                let sin = seconds(&turns);
                let pairs = vec![
                    x.clone() * cos.clone() - y.clone() * sin.clone(),
                    y * cos + x * sin,
                ];
                head = Tensor::stack::<3>(pairs, 2).reshape([tokens, heads.dim]);
            }
            let mut head = values(&head);
            if dtype != KvDtype::Bf16 && !is_value {
                spread(&mut head);
            }
            if dtype != KvDtype::Bf16 && !is_query {
                let stored = head.chunks(dtype.group()).flat_map(|group| {
                    let (scale, codes) = Scale::quantise(dtype, group);
                    codes.map(move |code| {
                        f32::from(code) * scale.step.to_f32() + scale.lowest.to_f32()
                    })
                });
                head = stored.collect();
            }
            matrix(head, tokens)
        };
        (0..self.program.projected_heads(layer)).map(head).collect()
    }

    /// Runs every expert on every token, and gives those that were not chosen no weight.
    fn experts(&self, experts: &Experts, scores: &Matrix, residual: &Matrix) -> Matrix {
        let routing = self.program.routing.unwrap();
        let input = self.norm(experts.norm, residual);
        let mut shares = values(&softmax(scores.clone(), 1));
        for shares in shares.chunks_mut(routing.experts) {
            let mut sorted = shares.to_vec();
            sorted.sort_by(|a, b| b.total_cmp(a));
            let total = if routing.renormalises {
                sorted[..routing.chosen].iter().sum()
            } else {
                1.0
            };
            shares.iter_mut().for_each(|share| {
                *share = if *share < sorted[routing.chosen - 1] {
                    0.0
                } else {
                    *share / total
                }
            });
        }
        let shares = matrix(shares, scores.dims()[0]);
        let shares = experts
            .weights
            .map_or(shares.clone(), |weights| shares * self.vector(weights));
        let outputs = (0..routing.experts).map(|expert| {
            let own = |all: MatrixId| {
                self.weights[all.0]
                    .clone()
                    .chunk(routing.experts, 0)
                    .remove(expert)
                    .transpose()
            };
            let up = input.clone().matmul(own(experts.up));
            (activate(experts.activation, firsts(&up)) * seconds(&up)).matmul(own(experts.down))
                * shares.clone().narrow(1, expert, 1)
        });
        outputs.reduce(|sum, output| sum + output).unwrap()
    }
}

/// `layers` holds the heads of every layer so far.
fn attend(attention: &Attention, layers: &[Vec<Matrix>]) -> Matrix {
    let heads = attention.heads;
    let own = layers.last().unwrap();
    let source = &layers[attention.source];
    let tokens = own[0].dims()[0];
    let window = attention.sight.0.unwrap_or(KvWindow {
        sink: usize::MAX,
        recent: 0,
    });
    let mask = (0..tokens * tokens).map(|index| {
        let query = index / tokens;
        let key = index % tokens;
        if key <= query && (key < window.sink || query - key < window.recent) {
            0.0
        } else {
            f32::NEG_INFINITY
        }
    });
    let mask = matrix(mask.collect(), tokens);
    let outs = (0..heads.query).map(|query| {
        let key = heads.query + query / heads.group();
        let scores = own[query].clone().matmul(source[key].clone().transpose()) * attention.scale;
        softmax(scores + mask.clone(), 1).matmul(source[key + heads.kv].clone())
    });
    Tensor::cat(outs.collect(), 1)
}
