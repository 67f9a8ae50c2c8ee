//! Rotary position embeddings (RoPE).

/// The angle that each pair of a head turns by, per position.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Rope {
    pub frequencies: Vec<f32>,
}

impl Rope {
    pub fn new(head_dim: usize, theta: f64) -> Self {
        let frequency = |pair: usize| theta.powf(-2.0 * pair as f64 / head_dim as f64) as f32;
        Self {
            frequencies: (0..head_dim / 2).map(frequency).collect(),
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
