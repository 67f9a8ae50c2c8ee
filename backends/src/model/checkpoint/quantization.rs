//! Reads a config's quantisation settings, and refuses by name those that are not implemented.

use serde_json::Value;

use crate::Error;

const ADVICE: &str = "use its bf16 original, with --weights int8 or int4 if need be, or a copy in FP8, AWQ, GPTQ, compressed-tensors or MLX";
const COMPRESSED_FORMATS: [&str; 6] = [
    "dense",
    "float-quantized",
    "int-quantized",
    "mixed-precision",
    "naive-quantized",
    "pack-quantized",
];

/// What a checkpoint's tensors do not tell of their format. Bits and groups follow from their shapes.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Quantization {
    /// What a tensor named `qweight` holds.
    pub(super) packing: Option<Packing>,
    /// The rows and columns that share an FP8 scale, if they form blocks.
    pub(super) block: Option<[usize; 2]>,
    /// Whether every integer weight must have zero points. Without them it would be read as symmetric.
    pub(super) needs_zero_points: bool,
    /// Whether every integer weight must list its columns' groups. Without that they would be read in plain order.
    pub(super) needs_group_index: bool,
    pub is_mxfp4: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Packing {
    Awq,
    /// The first version of the format stores each zero point less one.
    Gptq {
        zero_offset: u32,
    },
}

/// The error for a model in a format that is not read.
pub fn refuse_format(format: &str) -> Error {
    Error::Unsupported(format!("its weights are in the {format} format; {ADVICE}"))
}

fn refuse_named(name: &str) -> Error {
    refuse_format(&format!(
        "{:.60}",
        name.to_uppercase().escape_debug().to_string()
    ))
}

/// Refuses a text setting that has none of the `implemented` values. `method` begins the format's name.
fn expect(method: &str, setting: &Value, implemented: &[&str]) -> Result<(), Error> {
    match setting.as_str() {
        Some(name)
            if !implemented
                .iter()
                .any(|known| known.eq_ignore_ascii_case(name)) =>
        {
            Err(refuse_named(&format!("{method}{name}")))
        }
        _ => Ok(()),
    }
}

fn block_of(setting: &Value) -> Option<[usize; 2]> {
    serde_json::from_value(setting.clone())
        .ok()
        .filter(|block: &[usize; 2]| !block.contains(&0))
}

impl Quantization {
    /// `settings` is the value of `key`, which is `quantization` or `quantization_config`.
    pub fn read(key: &str, settings: &Value) -> Result<Self, Error> {
        let mut quantization = Self::default();
        let Some(method) = settings["quant_method"]
            .as_str()
            .or(settings["quant_algo"].as_str())
        else {
            return check_mlx(key, settings).map(|()| quantization);
        };
        match method {
            "awq" => {
                expect("AWQ ", &settings["version"], &["gemm"])?;
                expect("AWQ ", &settings["format"], &["gemm"])?;
                expect("AWQ ", &settings["backend"], &["auto", "autoawq"])?;
                quantization.packing = Some(Packing::Awq);
            }
            "gptq" => {
                let format = settings
                    .get("checkpoint_format")
                    .unwrap_or(&settings["format"]);
                expect("GPTQ ", format, &["gptq", "gptq_v2"])?;
                quantization.packing = Some(Packing::Gptq {
                    zero_offset: u32::from(format != "gptq_v2"),
                });
                quantization.needs_group_index = settings["desc_act"] == true;
            }
            "fp8" => {
                expect("FP8 ", &settings["fmt"], &["e4m3"])?;
                quantization.block = block_of(&settings["weight_block_size"]);
            }
            "mxfp4" => quantization.is_mxfp4 = true,
            "compressed-tensors" => quantization = read_compressed_tensors(settings)?,
            other => return Err(refuse_named(other)),
        }
        Ok(quantization)
    }
}

fn check_mlx(key: &str, settings: &Value) -> Result<(), Error> {
    let layers = settings
        .as_object()
        .into_iter()
        .flat_map(|fields| fields.values());
    for settings in [settings].into_iter().chain(layers) {
        expect("", &settings["mode"], &["affine"])?;
    }
    if !settings.is_null() && !settings["bits"].is_u64() {
        return Err(Error::Unsupported(format!(
            "its `{key}` is of an unknown kind; {ADVICE}"
        )));
    }
    Ok(())
}

fn read_compressed_tensors(settings: &Value) -> Result<Quantization, Error> {
    expect("", &settings["format"], &COMPRESSED_FORMATS)?;
    expect("", &settings["sparsity_config"]["format"], &["dense"])?;
    // These rotate activations at run time, without which the weights mean nothing.
    if settings["transform_config"]
        .as_object()
        .is_some_and(|transforms| !transforms.is_empty())
    {
        return Err(refuse_format(
            "transformed (SpinQuant or QuIP) compressed-tensors",
        ));
    }
    let mut block = None;
    let mut integer_schemes = Vec::new();
    for group in settings["config_groups"]
        .as_object()
        .into_iter()
        .flat_map(|groups| groups.values())
    {
        expect("", &group["format"], &COMPRESSED_FORMATS)?;
        let weights = &group["weights"];
        if weights["type"] == "float" && weights["num_bits"] != 8 {
            return Err(refuse_named(&format!("FP{}", weights["num_bits"])));
        }
        block = block.or(block_of(&weights["block_structure"]));
        if weights["type"] == "int" {
            integer_schemes.push(weights);
        }
    }
    let all = |holds: fn(&Value) -> bool| {
        !integer_schemes.is_empty() && integer_schemes.iter().all(|weights| holds(weights))
    };
    Ok(Quantization {
        packing: None,
        is_mxfp4: false,
        block,
        needs_zero_points: all(|weights| weights["symmetric"] == false),
        needs_group_index: all(|weights| weights["actorder"] == "group"),
    })
}
