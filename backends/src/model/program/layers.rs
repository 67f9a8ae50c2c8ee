//! The layers that carry state from one token to the next.

use super::{LayerId, Norm, VectorId};
use crate::AttentionWindow;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Layer {
    /// Attention over a KV cache of its own.
    Attention(Attention),
    /// Attention that projects only queries, and reads the KV cache of the earlier layer `source`.
    SharedKvAttention {
        attention: Attention,
        source: LayerId,
    },
    /// Stores only keys and values, into the KV cache of a drafter's layer `target`. It has no query heads.
    ContextKv {
        attention: Attention,
        target: LayerId,
        /// Where its heads begin in a projection that serves several layers.
        first_column: usize,
    },
}

impl Layer {
    pub fn attention(&self) -> &Attention {
        match self {
            Self::Attention(attention)
            | Self::SharedKvAttention { attention, .. }
            | Self::ContextKv { attention, .. } => attention,
        }
    }

    pub fn attention_mut(&mut self) -> &mut Attention {
        match self {
            Self::Attention(attention)
            | Self::SharedKvAttention { attention, .. }
            | Self::ContextKv { attention, .. } => attention,
        }
    }

    /// Where its heads begin in the projection that it is given.
    pub fn first_column(&self) -> usize {
        match *self {
            Self::ContextKv { first_column, .. } => first_column,
            _ => 0,
        }
    }

    /// The heads in the layer's projection: its queries', then any keys' and values'.
    pub fn projected_heads(&self) -> usize {
        match self {
            Self::Attention(attention) | Self::ContextKv { attention, .. } => {
                attention.heads.query + 2 * attention.heads.kv
            }
            Self::SharedKvAttention { attention, .. } => attention.heads.query,
        }
    }
}

/// One layer's attention. Every field may differ from layer to layer.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Attention {
    pub heads: HeadShape,
    pub window: AttentionWindow,
    /// The factor on the scores before the softmax.
    pub scale: f32,
    /// An index into [`super::Program::ropes`].
    pub rope: usize,
    /// Applied to queries together with RoPE.
    pub query_scaling: Option<QueryScaling>,
    /// Added to the projected heads before anything else.
    pub bias: Option<VectorId>,
    /// Applied to each query and key head before RoPE. Its gain holds the queries' and then the keys'.
    pub norm: Option<Norm>,
    /// For each query head, the score of one more key, whose value is zero. `scale` applies to it as to any other.
    pub sink_logits: Option<VectorId>,
    /// Whether value heads are normalised too, with no gain.
    pub norms_values: bool,
    /// Whether a query also sees the later tokens of its draft block, or of its image's tile.
    pub sees_block: bool,
    /// Whether position 0 has no key, as in a layer that predicts from each token and the one before it.
    pub skips_first_key: bool,
}

impl Attention {
    /// Layers for which this is equal store KV in the same form.
    pub fn kv_kind(&self) -> (AttentionWindow, usize, usize) {
        (self.window, self.heads.kv, self.heads.dim)
    }
}

/// Llama 4's attention temperature: queries are multiplied by `1 + beta * ln(1 + floor(position / period))`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct QueryScaling {
    pub beta: f32,
    pub period: usize,
}

impl QueryScaling {
    pub fn at(self, position: usize) -> f32 {
        1.0 + self.beta * ((1 + position / self.period) as f32).ln()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct HeadShape {
    pub query: usize,
    pub kv: usize,
    pub dim: usize,
}

impl HeadShape {
    pub fn query_width(self) -> usize {
        self.query * self.dim
    }

    pub fn kv_width(self) -> usize {
        self.kv * self.dim
    }

    /// How many query heads share one KV head, as in grouped-query attention.
    pub fn group(self) -> usize {
        self.query / self.kv
    }
}
