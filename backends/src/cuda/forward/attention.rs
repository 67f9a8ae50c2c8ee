//! Launches a layer's attention, and what stores its keys and values.

use super::Pass;
use crate::Error;
use crate::cuda::abi::{self, EpilogueKind, NONE};
use crate::cuda::inputs::Section;
use crate::cuda::jit::{AttentionTile, Phase, SPAN_TOKENS, SPLIT_KEYS, Specialization};
use crate::model::{LayerId, ValueId};
use crate::plan::FusedOp;

impl Pass<'_> {
    /// Computes the cosines and sines of every RoPE at the step's positions.
    pub(super) fn rope_cos_sin(&self) -> Result<(), Error> {
        let tokens = self.inputs.address(Section::Tokens);
        let count = self.inputs.count(Section::Tokens);
        for (frequencies, cos_sin) in self.loaded.frequencies.iter().zip(&self.scratch.cos_sin) {
            let mut kernel = self.loaded.kernels.rope_cos_sin;
            kernel.threads = frequencies.bytes / size_of::<f32>();
            // SAFETY: these are the arguments of `rope_cos_sin`; see `new`.
            unsafe {
                kernel.launch(
                    self.stream,
                    [self.sizes.tokens, 1, 1],
                    &[&frequencies.address, &tokens, &count, &cos_sin.address],
                )
            }?;
        }
        Ok(())
    }

    /// Where a layer's rotated queries, keys and values go.
    pub(super) fn qkv_epilogue(&self, layer: LayerId, queries: ValueId) -> abi::Epilogue {
        let program = &self.loaded.program;
        let attention = program.attention(layer);
        let heads = attention.heads;
        let site = program.kv.sites[layer.0];
        let features = heads.query_width() + 2 * heads.kv_width();
        abi::Epilogue {
            pages: self.loaded.kv_buffers[site.buffer].address,
            slots: self.inputs.address(Section::Slots) + 4 * site.group as u64,
            cos_sin: self.scratch.cos_sin[attention.rope].address,
            kv_heads: heads.kv as u32,
            head_dim: heads.dim as u32,
            slot_len: program.kv.slot_len as u32,
            groups: program.kv.windows.len() as u32,
            slot_heads: site.slot_heads as u32,
            ..abi::Epilogue::new(
                EpilogueKind::Qkv,
                self.address(queries),
                features,
                heads.query_width(),
            )
        }
    }

    /// Launches the first of `ops`, together with those after it that read the next columns of its projection. Returns how many that makes.
    pub(super) fn qk_norm_rope(&self, ops: &[FusedOp]) -> Result<usize, Error> {
        let FusedOp::QkNormRope {
            qkv,
            layer,
            queries,
        } = ops[0]
        else {
            unreachable!("the caller has matched it")
        };
        let program = &self.loaded.program;
        let attention = program.attention(layer);
        let heads = program.layers[layer.0].projected_heads();
        let first_column = program.layers[layer.0].first_column();
        // Only a drafter's layers share a projection, and all of those have one shape.
        let together = ops.iter().map_while(|op| match *op {
            FusedOp::QkNormRope {
                qkv: read, layer, ..
            } if read == qkv => Some(layer),
            _ => None,
        });
        let mut layers = abi::RopeLayers::default();
        let mut count = 0;
        for layer in together.take(abi::MAX_ROPE_LAYERS) {
            let epilogue = self.qkv_epilogue(layer, queries);
            layers.gains[count] = self.vector(program.attention(layer).norm.map(|norm| norm.gain));
            layers.pages[count] = epilogue.pages;
            layers.slots[count] = epilogue.slots;
            count += 1;
        }
        let arguments = abi::QkNormRope {
            projected: self.address(qkv) + (size_of::<f32>() * first_column) as u64,
            bias: self.vector(attention.bias),

            count: self.row_count(qkv),
            tokens: self.inputs.address(Section::Tokens),
            stride: self.stride(qkv) as u32,
            heads: heads as u32,
            norms_values: attention.norms_values.into(),
            eps: attention.norm.map_or(0.0, |norm| norm.eps),
            query_beta: attention.query_scaling.map_or(0.0, |scaling| scaling.beta),
            query_period: attention
                .query_scaling
                .map_or(0, |scaling| scaling.period as u32),
        };
        let kernel = self
            .loaded
            .kernels
            .get(Specialization::qk_norm_rope(program, layer));
        let grid = [
            self.sizes.tokens,
            heads.div_ceil(kernel.threads / 32),
            count,
        ];
        // SAFETY: these are the arguments of `qk_norm_rope`; see `new`.
        unsafe {
            kernel.launch(
                self.stream,
                grid,
                &[&arguments, &self.qkv_epilogue(layer, queries), &layers],
            )
        }?;
        Ok(count)
    }

    /// Attends for the step's spans of one phase.
    pub(super) fn attention(
        &self,
        queries: ValueId,
        layer: LayerId,
        output: ValueId,
        phase: Phase,
    ) -> Result<(), Error> {
        let program = &self.loaded.program;
        let scratch = self.scratch;
        let (section, spans) = match phase {
            Phase::Decode => (Section::DecodeSpans, self.sizes.decode_spans),
            Phase::Prefill => (Section::PrefillSpans, self.sizes.prefill_spans),
            Phase::SharedPrefix => (Section::SharedSpans, self.sizes.shared_spans),
        };
        let attention = program.attention(layer);
        let heads = attention.heads;
        let sliding = attention.window.sliding();
        if spans == 0 || (phase == Phase::SharedPrefix && sliding.is_some()) {
            return Ok(());
        }
        let site = program.kv.sites[layer.0];
        let arguments = abi::Attention {
            queries: self.address(queries),
            out: self.address(output),
            pages: self.loaded.kv_buffers[site.buffer].address,
            spans: self.inputs.address(section),
            span_count: self.inputs.count(section),
            decode_spans: self.inputs.address(Section::DecodeSpans),
            tables: scratch.inputs.address(Section::Tables),
            partials: scratch.partials.address,
            arrivals: scratch.arrivals.address,
            sink_logits: self.vector(attention.sink_logits),
            query_heads: heads.query as u32,
            kv_heads: heads.kv as u32,
            slot_len: program.kv.slot_len as u32,
            groups: program.kv.windows.len() as u32,
            group: site.group as u32,
            window: sliding.map_or(NONE, |window| window.recent as u32),
            sink: attention.window.sink() as u32,
            slot_heads: site.slot_heads as u32,
            scale_log2: attention.scale * std::f32::consts::LOG2_E,
            sees_block: attention.sees_block.into(),
            first_key: attention.skips_first_key.into(),
            overlaps: (self.sizes.prefill_spans > 0 && self.sizes.decode_spans > 0).into(),
        };
        let tile =
            AttentionTile::choose(self.loaded.chip, attention, program.kv.dtype, phase, spans);
        let query_blocks =
            |span_tokens: usize| heads.kv * (span_tokens * heads.group()).div_ceil(tile.queries());
        let grid = match phase {
            Phase::Decode => {
                let visible_splits = sliding.map_or(usize::MAX, |window| {
                    window.recent.div_ceil(SPLIT_KEYS) + 1 + window.sink.min(1)
                });
                [
                    self.sizes.num_kv_splits.min(visible_splits),
                    query_blocks(1),
                    spans,
                ]
            }
            Phase::Prefill | Phase::SharedPrefix => [1, query_blocks(SPAN_TOKENS), spans],
        };
        let kernel = self.loaded.kernels.get(Specialization::Attention(tile));
        // SAFETY: this is the argument of `attention`; see `new`.
        unsafe { kernel.launch(self.stream, grid, &[&arguments]) }
    }
}
