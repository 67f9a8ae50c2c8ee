//! Each operation in plain burn and f32, over a whole sequence with no pages: slow and evident.

use burn_flex::Flex;
use burn_tensor::activation::{log_softmax, silu, softmax};
use burn_tensor::{Int, Tensor, TensorData, s};

use crate::model::{Attention, Epilogue, Op, Prologue, Rope};
use crate::threads::Threads;
use crate::{KvLayout, Model};

/// `[tokens, width]`, or `[rows, cols]` for a weight.
type Matrix = Tensor<Flex, 2>;

fn tensor<const D: usize>(values: Vec<f32>, shape: [usize; D]) -> Tensor<Flex, D> {
    Tensor::from_data(TensorData::new(values, shape), &Default::default())
}

/// The log-probabilities after each token, as `[tokens, vocab_size]`.
pub(super) fn logprobs(model: &Model, tokens: &[u32]) -> Vec<f32> {
    let (program, threads) = (&model.program, Threads::start(Some(1)).unwrap());
    let weights = model.load_matrices(&threads.pool, &|_, _| (), |matrix, values| {
        let live = values
            .iter()
            .take(matrix.rows() * matrix.cols)
            .map(|&value| value.into());
        Ok(tensor(live.collect(), [matrix.rows(), matrix.cols]))
    });
    let (weights, gains) = (weights.unwrap(), model.load_gains().unwrap());
    let gains = tensor(gains, [program.gains.len(), program.hidden_size]);
    let ids = TensorData::new(tokens.iter().map(|&id| id as i32).collect(), [tokens.len()]);
    let ids = Tensor::<Flex, 1, Int>::from_data(ids, &Default::default());

    let [mut residual, mut qkv, mut attended, mut gated] =
        [(); 4].map(|()| tensor(vec![0.0], [1, 1]));
    for op in &program.ops {
        match *op {
            Op::Embed(table) => residual = weights[table.0].clone().select(0, ids.clone()),
            Op::Attention { layer } => {
                let attention = &program.layers[layer];
                attended = attend(qkv.clone(), attention, &program.ropes[attention.rope]);
            }
            Op::Linear(linear) => {
                let input = match linear.prologue {
                    Prologue::Attended => attended.clone(),
                    Prologue::Gated => gated.clone(),
                    Prologue::Normed(norm) => {
                        let size = (residual.clone().square().mean_dim(1) + norm.eps).sqrt();
                        residual.clone() / size * gains.clone().narrow(0, norm.gain, 1)
                    }
                };
                let out = input.matmul(weights[linear.weight.0].clone().transpose());
                match linear.epilogue {
                    Epilogue::Qkv { .. } => qkv = out,
                    Epilogue::Residual => residual = residual + out,
                    Epilogue::SiluGate => gated = silu(firsts(&out)) * seconds(&out),
                    Epilogue::Logits => return log_softmax(out, 1).into_data().into_vec().unwrap(),
                }
            }
        }
    }
    panic!("the program gives no logits");
}

fn firsts(pairs: &Matrix) -> Matrix {
    pairs.clone().slice(s![.., 0..;2])
}

fn seconds(pairs: &Matrix) -> Matrix {
    pairs.clone().slice(s![.., 1..;2])
}

fn attend(qkv: Matrix, attention: &Attention, rope: &Rope) -> Matrix {
    let (heads, tokens) = (attention.heads, qkv.dims()[0]);
    let mut turns = Vec::new();
    (0..tokens).for_each(|position| rope.extend_turns(position, &mut turns));
    let turns = tensor(turns, [tokens, heads.dim]);
    let head = |index: usize| qkv.clone().narrow(1, index * heads.dim, heads.dim);
    let rotated = |index: usize| {
        let (x, y, cos, sin) = (
            firsts(&head(index)),
            seconds(&head(index)),
            firsts(&turns),
            seconds(&turns),
        );
        Tensor::cat(
            vec![
                x.clone() * cos.clone() - y.clone() * sin.clone(),
                y * cos + x * sin,
            ],
            1,
        )
    };
    let mask = (0..tokens * tokens).map(|index| {
        let (query, key) = (index / tokens, index % tokens);
        let visible = KvLayout::first_visible(attention.window, query)..=query;
        if visible.contains(&key) {
            0.0
        } else {
            f32::NEG_INFINITY
        }
    });
    let mask = tensor(mask.collect(), [tokens, tokens]);
    let outs = (0..heads.query).map(|query| {
        let key = heads.query + query / heads.group();
        let scores = rotated(query).matmul(rotated(key).transpose()) * attention.scale;
        softmax(scores + mask.clone(), 1).matmul(head(key + heads.kv))
    });
    Tensor::cat(outs.collect(), 1)
}
