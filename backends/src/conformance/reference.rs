//! The reference implementation: each of a program's operations in plain burn and f32, with no fusion and no pages.

use burn_flex::Flex;
use burn_tensor::activation::{log_softmax, sigmoid, silu, softmax, softplus};
use burn_tensor::{Int, Tensor, TensorData, s};

use crate::model::kv_quant::{Scale, hadamard};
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

struct Reference<'a> {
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
                match shape.format {
                    WeightFormat::Affine(quant) => quant.decode(row, shape.cols).collect(),
                    WeightFormat::Fp8(scales) => scales.decode(row, shape.cols).collect(),
                    WeightFormat::Bf16 => bytemuck::cast_slice::<_, half::bf16>(row)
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
    let reference = Reference {
        program: &model.program,
        weights: weights.unwrap(),
        vectors: vectors.collect(),
    };
    values(&log_softmax(reference.logits(tokens), 1))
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
        Activation::QuickGelu => x.clone() * sigmoid(x * QUICK_GELU_FACTOR),
        Activation::Gelu => x * 0.5 * (inner.tanh() + 1.0),
    }
}

fn gated(activation: Activation, gate_up: &Matrix) -> Matrix {
    activate(activation, firsts(gate_up)) * seconds(gate_up)
}

impl Reference<'_> {
    fn vector(&self, id: VectorId) -> Matrix {
        self.vectors[id.0].clone()
    }

    fn norm(&self, norm: Norm, values: Matrix) -> Matrix {
        unit(values, norm.eps) * self.vector(norm.gain)
    }

    fn logits(&self, tokens: &[u32]) -> Matrix {
        let ids = TensorData::new(tokens.iter().map(|&id| id as i32).collect(), [tokens.len()]);
        let rows = |table: MatrixId| {
            self.weights[table.0].clone().select(
                0,
                Tensor::<Flex, 1, Int>::from_data(ids.clone(), &Default::default()),
            )
        };
        let mut results: Vec<Matrix> = Vec::new();
        // For each layer, its key heads and then its value heads.
        let mut kv_caches = vec![Vec::new(); self.program.layers.len()];
        for op in self.program.ops() {
            let value = |id: ValueId| results[id.0].clone();
            results.push(match *op {
                Op::Embedding { table, scale } => rows(table) * scale,
                Op::RmsNorm { input, norm } => self.norm(norm, value(input)),
                Op::Linear { input, weight } => {
                    value(input).matmul(self.weights[weight.0].clone().transpose())
                }
                Op::GatedActivation {
                    gate_up,
                    activation,
                } => gated(activation, &value(gate_up)),
                Op::Add { left, right } => value(left) + value(right),
                Op::AddBias { input, bias } => value(input) + self.vector(bias),
                Op::Scale { input, factor } => value(input) * self.vector(factor),
                Op::QkNormRope { qkv, layer } => {
                    let mut heads = self.heads(layer, &value(qkv));
                    kv_caches[layer.0] = heads.split_off(self.program.attention(layer).heads.query);
                    Tensor::cat(heads, 1)
                }
                Op::Attention { queries, layer } => match &self.program.layers[layer.0] {
                    Layer::Attention(attention) => attend(
                        attention,
                        value(queries),
                        &kv_caches[layer.0],
                        attention.sink_logits.map(|logits| self.vector(logits)),
                    ),
                    Layer::ContextKv { .. } => unreachable!("it has no queries"),
                    Layer::SharedKvAttention { attention, source } => {
                        attend(attention, value(queries), &kv_caches[source.0], None)
                    }
                },
                Op::DeltaNet(op) => self.delta_net(op, &value(op.projected), value(op.gates)),
                Op::SigmoidGate(op) => {
                    let width = if op.is_per_column {
                        value(op.input).dims()[1]
                    } else {
                        1
                    };
                    value(op.input) * sigmoid(value(op.gates).narrow(1, op.first_column, width))
                }
                Op::Route { scores, moe } => self.route(&self.program.moes[moe.0], value(scores)),
                Op::Experts { input, routes, moe } => {
                    self.experts(&self.program.moes[moe.0], &value(input), &value(routes))
                }
                Op::PerLayerEmbedding(op) => {
                    let columns = |all: Matrix| all.narrow(1, op.first_column, op.width);
                    let input = self.norm(op.norm, columns(value(op.projected)))
                        + columns(rows(op.table)) * op.scale;
                    activate(op.activation, value(op.gate)) * input
                }
                // The reference gives logits after every token.
                Op::Tap(_)
                | Op::BlockConv(_)
                | Op::TokenShift { .. }
                | Op::SaveState { .. }
                | Op::LoadState { .. } => {
                    unreachable!("drafters have references of their own")
                }
                Op::SelectSampled { input } => value(input),
                Op::Softcap { input, cap } => (value(input) / cap).tanh() * cap,
            });
        }
        results.pop().unwrap()
    }

    /// A layer's queries, keys and values, head by head, as attention sees them.
    fn heads(&self, layer: LayerId, all: &Matrix) -> Vec<Matrix> {
        let attention = self.program.attention(layer);
        let dtype = self.program.kv.dtype;
        let tokens = all.dims()[0];
        let heads = attention.heads;
        let mut cos_sin = Vec::new();
        for position in 0..tokens {
            self.program.ropes[attention.rope].extend_cos_sin(position, &mut cos_sin);
        }
        let cos_sin = matrix(cos_sin, tokens);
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
                let cos = firsts(&cos_sin);
                let sin = seconds(&cos_sin);
                let pairs = vec![
                    x.clone() * cos.clone() - y.clone() * sin.clone(),
                    y * cos + x * sin,
                ];
                head = Tensor::stack::<3>(pairs, 2).reshape([tokens, heads.dim]);
            }
            if let Some(scaling) = attention.query_scaling.filter(|_| is_query) {
                let factors = (0..tokens).map(|position| scaling.at(position));
                head = head * matrix(factors.collect(), tokens);
            }
            let mut head = values(&head);
            if dtype != KvDtype::Bf16 && !is_value {
                hadamard(&mut head);
            }
            if dtype != KvDtype::Bf16 && !is_query {
                let stored = head.chunks(dtype.group()).flat_map(|group| {
                    let (scale, codes) = Scale::quantize(dtype, group);
                    codes.map(move |code| {
                        f32::from(code) * scale.step.to_f32() + scale.lowest.to_f32()
                    })
                });
                head = stored.collect();
            }
            matrix(head, tokens)
        };
        (0..self.program.layers[layer.0].projected_heads())
            .map(head)
            .collect()
    }

    fn delta_net(&self, op: DeltaNetOp, projected: &Matrix, gates: Matrix) -> Matrix {
        let net = self.program.delta_net(op.layer);
        let heads = net.heads;
        let tokens = projected.dims()[0];
        let channels = heads.channels();
        let parameters =
            |first: usize, len: usize| self.vector(net.parameters).narrow(1, first, len);
        let [rates, time_biases, gain] = heads.parameter_starts();
        let weights = parameters(0, rates)
            .reshape([channels, CONV_TAPS])
            .transpose();
        let zeros = |rows: usize, cols: usize| matrix(vec![0.0; rows * cols], rows);
        let inputs = Tensor::cat(
            vec![
                zeros(CONV_TAPS - 1, channels),
                projected.clone().narrow(1, 0, channels),
            ],
            0,
        );
        let terms = (0..CONV_TAPS)
            .map(|tap| inputs.clone().narrow(0, tap, tokens) * weights.clone().narrow(0, tap, 1));
        let convolved = silu(terms.reduce(|sum, term| sum + term).unwrap());
        let gates = gates.narrow(1, op.first_gate, 2 * heads.value);
        let strengths = sigmoid(firsts(&gates));
        let times = softplus(seconds(&gates) + parameters(time_biases, heads.value), 1.0);
        let decays = (times * parameters(rates, heads.value)).exp();

        let outputs = (0..heads.value).map(|head| {
            let [queries, keys] = [0, heads.key_width()].map(|first| {
                let own = convolved.clone().narrow(
                    1,
                    first + heads.key_head_of(head) * heads.key_dim,
                    heads.key_dim,
                );
                own.clone() / (own.square().sum_dim(1) + L2_NORM_EPS).sqrt()
            });
            let own = |all: &Matrix, first: usize| {
                all.clone()
                    .narrow(1, first + head * heads.value_dim, heads.value_dim)
            };
            let head_values = own(&convolved, 2 * heads.key_width());
            let mut state = zeros(heads.key_dim, heads.value_dim);
            let rows = (0..tokens).map(|token| {
                let row = |all: &Matrix| all.clone().narrow(0, token, 1);
                let decayed = state.clone() * row(&decays).narrow(1, head, 1);
                let error = row(&head_values) - row(&keys).matmul(decayed.clone());
                state = decayed
                    + row(&keys)
                        .transpose()
                        .matmul(error * row(&strengths).narrow(1, head, 1));
                row(&queries).matmul(state.clone()) / (heads.key_dim as f32).sqrt()
            });
            unit(Tensor::cat(rows.collect(), 0), net.eps)
                * parameters(gain, heads.value_dim)
                * silu(own(projected, channels))
        });
        Tensor::cat(outputs.collect(), 1)
    }

    /// Each expert's weight for each token, which is zero outside the top k.
    fn route(&self, moe: &Moe, scores: Matrix) -> Matrix {
        let routing = moe.routing;
        let tokens = scores.dims()[0];
        let scores = moe
            .biases
            .map_or(scores.clone(), |biases| scores + self.vector(biases.router));
        let mut weights = values(&softmax(scores, 1));
        for weights in weights.chunks_mut(routing.num_experts) {
            let mut sorted = weights.to_vec();
            sorted.sort_by(|a, b| b.total_cmp(a));
            let top = &sorted[..routing.top_k];
            let sum = if routing.renormalize {
                top.iter().sum()
            } else {
                1.0
            };
            for weight in weights {
                *weight = if *weight < top[routing.top_k - 1] {
                    0.0
                } else {
                    *weight / sum
                };
            }
        }
        match moe.expert_scales {
            Some(scales) => matrix(weights, tokens) * self.vector(scales),
            None => matrix(weights, tokens),
        }
    }

    /// Runs every expert on every token.
    fn experts(&self, moe: &Moe, input: &Matrix, weights: &Matrix) -> Matrix {
        let num_experts = moe.routing.num_experts;
        let outputs = (0..num_experts).map(|expert| {
            let own = |all: MatrixId| {
                self.weights[all.0]
                    .clone()
                    .chunk(num_experts, 0)
                    .remove(expert)
                    .transpose()
            };
            let gate_up = input.clone().matmul(own(moe.gate_up));
            let bias = |all: VectorId| self.vector(all).chunk(num_experts, 1).remove(expert);
            let output = match moe.biases {
                None => gated(moe.activation, &gate_up).matmul(own(moe.down)),
                Some(biases @ MoeBiases { limit, .. }) => {
                    let gate_up = gate_up + bias(biases.gate_up);
                    let gated = activate(moe.activation, firsts(&gate_up).clamp_max(limit))
                        * (seconds(&gate_up).clamp(-limit, limit) + 1.0);
                    gated.matmul(own(moe.down)) + bias(biases.down)
                }
            };
            output * weights.clone().narrow(1, expert, 1)
        });
        outputs.reduce(|sum, output| sum + output).unwrap()
    }
}

fn attend(
    attention: &Attention,
    queries: Matrix,
    kv_cache: &[Matrix],
    sink_logits: Option<Matrix>,
) -> Matrix {
    let heads = attention.heads;
    let tokens = queries.dims()[0];
    let queries = queries.chunk(heads.query, 1);
    let window = attention.window.sliding().unwrap_or(KvWindow {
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
        let key = query / heads.group();
        let scores = queries[query]
            .clone()
            .matmul(kv_cache[key].clone().transpose())
            * attention.scale;
        let sink = sink_logits.as_ref().map_or(f32::NEG_INFINITY, |logits| {
            values(logits)[query] * attention.scale
        });
        let scores = Tensor::cat(
            vec![scores + mask.clone(), matrix(vec![sink; tokens], tokens)],
            1,
        );
        softmax(scores, 1)
            .narrow(1, 0, tokens)
            .matmul(kv_cache[key + heads.kv].clone())
    });
    Tensor::cat(outs.collect(), 1)
}
