//! Gives a program the names and the order of rows that its tensors have in a GGUF file.

use std::collections::HashSet;

use super::Gguf;
use super::config::{ROPE_DIVISORS, architecture};
use crate::model::{Matrix, MatrixPart, Recurrent};
use crate::{Error, Program};

/// Modules outside the layers, as transformers names them and as GGUF does.
const OUTER_NAMES: [(&str, &str); 6] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.embed_tokens_per_layer", "per_layer_token_embd"),
    ("model.per_layer_model_projection", "per_layer_model_proj"),
    ("model.per_layer_projection_norm", "per_layer_proj_norm"),
];

/// The same within a layer. A tensor that is no module's weight or bias has its whole name here.
const LAYER_NAMES: [(&str, &str); 50] = [
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.gate_up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("self_attn.sinks", "attn_sinks.weight"),
    ("mlp.experts.gate_up_proj_bias", "ffn_gate_exps.bias"),
    ("mlp.experts.down_proj_bias", "ffn_down_exps.bias"),
    ("mlp.router", "ffn_gate_inp"),
    ("mlp.gate", "ffn_gate_inp"),
    ("block_sparse_moe.router.layer", "ffn_gate_inp"),
    ("router.proj", "ffn_gate_inp"),
    ("router.scale", "ffn_gate_inp.scale"),
    ("router.per_expert_scale", "ffn_down_exps.scale"),
    ("shared_mlp.input_linear", "ffn_gate_up_shexp"),
    ("shared_mlp.output_linear", "ffn_down_shexp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    ("mtp.fc", "nextn.eh_proj"),
    ("mtp.pre_fc_norm_embedding", "nextn.enorm"),
    ("mtp.pre_fc_norm_hidden", "nextn.hnorm"),
    ("mtp.norm", "nextn.shared_head_norm"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("layer_scalar", "layer_output_scale.weight"),
];

/// In these, the converter has already made neighbours of the dimensions that RoPE turns together.
const PAIRED_ARCHITECTURES: [&str; 5] = ["llama", "mistral3", "granite", "granitemoe", "smollm3"];

/// The layer's prefix in GGUF, and the rest of the name.
fn split_layer(name: &str) -> Option<(String, &str)> {
    let (layer, rest) = name.strip_prefix("model.layers.")?.split_once('.')?;
    Some((format!("blk.{layer}."), rest))
}

fn gguf_name(name: &str, architecture: &str) -> String {
    let (prefix, rest, table) = match split_layer(name) {
        Some((prefix, rest)) => (prefix, rest, &LAYER_NAMES[..]),
        None => (String::new(), name, &OUTER_NAMES[..]),
    };
    let module = rest.trim_end_matches(".weight").trim_end_matches(".bias");
    let keeps_post_attention_name = ["gemma", "qwen35", "gpt-oss"]
        .iter()
        .any(|start| architecture.starts_with(start));
    let renamed = match table.iter().find(|(own, _)| *own == module) {
        _ if keeps_post_attention_name && module == "post_attention_layernorm" => {
            "post_attention_norm"
        }
        Some((_, renamed)) => renamed,
        None => module,
    };
    format!("{prefix}{renamed}{}", &rest[module.len()..])
}

/// Gives the tensors for multi-token prediction the names of a layer after the model's own, as the converter does.
fn number_mtp_layer(program: &mut Program, layer: usize) {
    let parts = program
        .matrices
        .iter_mut()
        .flat_map(|matrix| &mut matrix.parts);
    let vectors = program
        .vectors
        .iter_mut()
        .flatten()
        .map(|part| &mut part.name);
    for name in parts.flat_map(|part| &mut part.names).chain(vectors) {
        if name.starts_with("mtp.") {
            *name = format!(
                "model.layers.{layer}.{}",
                name.trim_start_matches("mtp.layers.0.")
            );
        }
    }
}

/// Makes a matrix of experts one of stacked tensors.
fn stack_experts(matrix: &mut Matrix, experts: usize, module: &str) {
    let (prefix, _) = split_layer(&matrix.parts[0].names[0]).expect("experts are in a layer");
    let rows = matrix.rows() / experts;
    matrix.parts = vec![MatrixPart::new(
        [format!("{prefix}{module}.weight")],
        [experts, rows],
    )];
}

impl Gguf {
    pub(super) fn rename_tensors(&self, program: &mut Program) -> Result<(), Error> {
        let (architecture, _) = architecture(&self.metadata)?;

        let is_paired = PAIRED_ARCHITECTURES.contains(&architecture);
        number_mtp_layer(program, self.own_layers());
        for moe in &program.moes {
            let experts = moe.routing.num_experts;
            stack_experts(&mut program.matrices[moe.down.0], experts, "ffn_down_exps");
            let gate_up = &mut program.matrices[moe.gate_up.0];
            stack_experts(gate_up, experts, "ffn_gate_up_exps");
            gate_up.parts[0] = gate_up.parts[0].clone().paired(gate_up.rows() / experts);
        }
        for matrix in &mut program.matrices {
            for name in matrix.parts.iter_mut().flat_map(|part| &mut part.names) {
                *name = gguf_name(name, architecture);
            }
            self.use_merged_delta_projections(&mut matrix.parts);
        }
        for part in program
            .matrices
            .iter_mut()
            .flat_map(|matrix| &mut matrix.parts)
        {
            let name = part.names[0].clone();
            if is_paired && (name.contains(".attn_q.") || name.contains(".attn_k.")) {
                if part
                    .pairing
                    .is_some_and(|pairing| ![0, pairing.run].contains(&pairing.paired))
                {
                    return Err(Error::Unsupported(format!(
                        "RoPE on a part of each head is not implemented for the GGUF architecture {architecture}"
                    )));
                }
                part.pairing = None;
            } else if name.contains("gate_up") && !self.has(&name) {
                part.names = vec![
                    name.replace("gate_up", "gate"),
                    name.replace("gate_up", "up"),
                ];
                *part.shape.last_mut().expect("it has rows") /= 2;
                part.pairing = None;
            }
        }
        for part in program.vectors.iter_mut().flatten() {
            part.name = gguf_name(&part.name, architecture);
            part.odd_name = part
                .name
                .strip_suffix("gate_exps.bias")
                .map(|start| format!("{start}up_exps.bias"));
            // The converter has added any 1 to the norms' gains, and has made a delta net's rates of their logarithms.
            part.offset = 0.0;
            if std::mem::take(&mut part.is_logarithmic) {
                part.scale = 1.0;
            }
        }
        // It has also reordered a delta net's value heads, so that they read the key heads in turn.
        for layer in &mut program.recurrent_layers {
            if let Recurrent::DeltaNet(net) = layer {
                net.heads.run = 1;
            }
        }
        self.refuse_unused_tensors(program, architecture)
    }

    /// Some converters store a delta net's four input projections as two tensors.
    fn use_merged_delta_projections(&self, parts: &mut Vec<MatrixPart>) {
        let merged_name = |part: &MatrixPart, own: &str, merged: &str| {
            let layer = part.names[0].strip_suffix(own)?;
            Some(format!("{layer}{merged}")).filter(|name| self.has(name))
        };
        if parts.len() > 1
            && let Some(name) = merged_name(&parts[1], "attn_gate.weight", "attn_qkv_gate.weight")
        {
            let rows = parts[0].shape[0] + parts.remove(1).shape[0];
            parts[0] = MatrixPart::new([name], [rows]);
        }
        for part in parts {
            if let Some(name) = merged_name(part, "ssm_beta.weight", "ssm_beta_alpha.weight") {
                let rows = 2 * part.shape[0];
                *part = MatrixPart::new([name], [rows]).paired(rows);
            }
        }
    }

    /// One architecture's name covers many variants, and a tensor that nothing reads is the only sign of some.
    fn refuse_unused_tensors(&self, program: &Program, architecture: &str) -> Result<(), Error> {
        let used: HashSet<&str> = program.tensors().map(|(name, _)| name).collect();
        // Gemma 4's files may have keys and values for the layers that read another layer's.
        let mtp_layer = format!("blk.{}.", self.own_layers());
        let is_spare = |name: &str| {
            name == ROPE_DIVISORS
                || architecture.starts_with("qwen35") && name.starts_with(&mtp_layer)
                || architecture == "gemma4"
                    && (name.contains(".attn_k") || name.contains(".attn_v"))
        };
        let names = self.entries.keys();
        match names
            .filter(|name| !used.contains(name.as_str()) && !is_spare(name))
            .min()
        {
            Some(name) => Err(Error::Unsupported(format!(
                "its tensor {name:?} has no place in the {architecture} model that the GGUF file describes; use another model"
            ))),
            None => Ok(()),
        }
    }
}
