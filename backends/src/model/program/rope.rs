//! Rotary position embeddings (RoPE).

/// The angle that each pair of a head turns by, per position.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Rope {
    /// One for each pair of the head, and zero for a pair that does not turn.
    pub frequencies: Vec<f32>,
    /// A checkpoint pairs each of the first half of this many dimensions with one of the second half.
    pub rotary_dim: usize,
    /// YaRN lengthens queries and keys, which comes to this factor on the attention scores.
    pub score_scale: f32,
}

impl Rope {
    pub fn new(head_dim: usize, theta: f64) -> Self {
        Self::partial(head_dim, head_dim, theta)
    }

    /// For a layer without position embeddings (NoPE).
    pub fn none(head_dim: usize) -> Self {
        Self::partial(head_dim, 0, 1.0)
    }

    /// Only the first `rotary_dim` dimensions of a head turn.
    pub fn partial(head_dim: usize, rotary_dim: usize, theta: f64) -> Self {
        let frequency = |pair: usize| theta.powf(-2.0 * pair as f64 / rotary_dim as f64) as f32;
        let mut frequencies: Vec<f32> = (0..rotary_dim / 2).map(frequency).collect();
        frequencies.resize(head_dim / 2, 0.0);
        Self {
            frequencies,
            rotary_dim,
            score_scale: 1.0,
        }
    }

    /// Appends `(cos, sin)` for each pair at `position`.
    ///
    /// The angle is rounded to f32, as it was when the models were trained.
    pub fn extend_cos_sin(&self, position: usize, cos_sin: &mut Vec<f32>) {
        for frequency in &self.frequencies {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            cos_sin.extend([cos, sin]);
        }
    }
}
