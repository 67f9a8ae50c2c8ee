//! Reads how a model sees, from its `config.json` and its processor's files.

use std::path::Path;

use fast_image_resize::FilterType;
use serde_json::{Map, Value, json};

use super::tiling::Tiling;
use super::towers::{Gemma4Config, Projector, SiglipConfig, TowerConfig, UnifiedConfig};
use super::{ImagePrompt, PromptPart};
use crate::families::{Config, refusal};
use crate::{Error, read_json};

/// Idefics 3's processor never makes an image longer than this.
const MAX_EDGE: usize = 4096;
/// Far above any published model, and low enough that no size overflows.
pub(super) const MAX_TILE_PATCHES: usize = 1 << 14;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    Idefics3,
    Gemma3,
    Gemma4,
}

/// The layers of the text model in which a tile's rows attend to each other in both directions.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Bidirectional {
    None,
    Sliding,
    All,
}

#[derive(Debug)]
pub(super) struct Settings {
    pub family: Family,
    pub tokens: ImagePrompt,
    /// What a model that looks token ids up in every layer takes for an image's rows.
    pub row_token: u32,
    pub bidirectional: Bidirectional,
    pub tiling: Tiling,
    pub filter: FilterType,
    /// What each byte is multiplied by, and each channel's mean and standard deviation after that.
    rescale_factor: f64,
    mean: [f64; 3],
    std: [f64; 3],
    pub tower: TowerConfig,
}

/// Since transformers 5, the image processor's settings are a section of the processor's.
fn read_processor(folder: &Path) -> Result<Config, Error> {
    let read = |name: &str| match folder.join(name) {
        path if path.exists() => read_json::<Map<String, Value>>(&path).map(Config::new),
        _ => Ok(Config::new(Map::new())),
    };
    match read("processor_config.json")?.section("image_processor")? {
        Some(section) => Ok(section),
        None => read("preprocessor_config.json"),
    }
}

impl Settings {
    /// `None` if the model has no tower of a known kind. Without the processor's files, it gets the settings of the published models.
    pub fn read(config: &Config, folder: &Path) -> Result<Option<Self>, Error> {
        let Some(vision) = config.section("vision_config")? else {
            return Ok(None);
        };
        let read = match &*config.require::<String>("model_type")? {
            "idefics3" => Self::idefics3,
            "gemma3" => Self::gemma3,
            "gemma4" => |config: &Config, vision, processor| {
                Self::gemma4(
                    config,
                    TowerConfig::Gemma4(Gemma4Config::read(vision)?),
                    Bidirectional::Sliding,
                    processor,
                )
            },
            "gemma4_unified" => |config: &Config, vision, processor| {
                Self::gemma4(
                    config,
                    TowerConfig::Unified(UnifiedConfig::read(vision)?),
                    Bidirectional::All,
                    processor,
                )
            },
            _ => return Ok(None),
        };
        read(config, vision, read_processor(folder)?).map(Some)
    }

    /// Reads what all processors have. The rest is as for a causal model without special tokens.
    fn new(
        family: Family,
        tower: TowerConfig,
        tiling: Tiling,
        processor: &Config,
        tokens: ImagePrompt,
    ) -> Result<Self, Error> {
        let normalizes = processor.get("do_normalize")?.unwrap_or(true);
        let channels = |key, unused| match normalizes {
            true => Ok::<_, Error>(processor.get(key)?.unwrap_or([0.5; 3])),
            false => Ok([unused; 3]),
        };
        Ok(Self {
            // These are Pillow's numbers.
            filter: match processor.require("resample")? {
                1 => FilterType::Lanczos3,
                2 => FilterType::Bilinear,
                3 => FilterType::CatmullRom,
                other => {
                    return Err(refusal(
                        "resample",
                        format!("{other} is not implemented, only 1, 2 and 3"),
                    ));
                }
            },
            rescale_factor: match processor.get("do_rescale")? {
                Some(false) => 1.0,
                _ => processor.positive("rescale_factor", Some(1.0 / 255.0))?,
            },
            mean: channels("image_mean", 0.0)?,
            std: channels("image_std", 1.0)?,
            row_token: tokens.placeholder,
            bidirectional: Bidirectional::None,
            family,
            tokens,
            tiling,
            tower,
        })
    }

    fn idefics3(config: &Config, vision: Config, processor: Config) -> Result<Self, Error> {
        let config = config
            .clone()
            .with_defaults(json!({ "scale_factor": 2, "image_token_id": 128_257 }));
        let vision = vision.with_defaults(
            json!({ "hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32 }),
        );
        let tower = SiglipConfig::read(vision, Projector::PixelShuffle, |_| {
            config.count("scale_factor", 16)
        })?;
        let side = tower.image_size;
        let processor = processor.with_defaults(json!({ "resample": 1, "size": { "longest_edge": 4 * side }, "max_image_size": { "longest_edge": side } }));
        processor.expect("max_image_size", json!({ "longest_edge": side }))?;
        processor.expect("do_resize", true)?;
        let size = processor
            .section("size")?
            .ok_or_else(|| refusal("size", "it is missing"))?;
        let tiling = Tiling::Grid {
            side,
            longest_edge: size.count("longest_edge", MAX_EDGE.min(16 * side))?,
            splits: processor.get("do_image_splitting")?.unwrap_or(true),
        };
        let token = config.require("image_token_id")?;
        let tokens = ImagePrompt {
            marker: token,
            placeholder: token,
            delimiters: Vec::new(),
        };
        Self::new(
            Family::Idefics3,
            TowerConfig::Siglip(tower),
            tiling,
            &processor,
            tokens,
        )
    }

    fn gemma3(config: &Config, vision: Config, processor: Config) -> Result<Self, Error> {
        let config = config.clone().with_defaults(json!({ "mm_tokens_per_image": 256, "boi_token_index": 255_999, "eoi_token_index": 256_000, "image_token_index": 262_144 }));
        let pooling = |patches_per_side: usize| {
            Ok(patches_per_side
                / config
                    .count("mm_tokens_per_image", patches_per_side.pow(2))?
                    .isqrt())
        };
        let tower = SiglipConfig::read(vision, Projector::AveragePool, pooling)?;
        let side = tower.image_size;
        let processor = processor.with_defaults(json!({ "resample": 2 }));
        processor.expect("size", json!({ "height": side, "width": side }))?;
        let begin = config.require("boi_token_index")?;
        let tokens = ImagePrompt {
            marker: begin,
            placeholder: config.require("image_token_index")?,
            delimiters: vec![begin, config.require("eoi_token_index")?],
        };
        Ok(Self {
            bidirectional: Bidirectional::All,
            ..Self::new(
                Family::Gemma3,
                TowerConfig::Siglip(tower),
                Tiling::Square { side },
                &processor,
                tokens,
            )?
        })
    }

    fn gemma4(
        config: &Config,
        tower: TowerConfig,
        bidirectional: Bidirectional,
        processor: Config,
    ) -> Result<Self, Error> {
        let config = config.clone().with_defaults(
            json!({ "boi_token_id": 255_999, "eoi_token_id": 258_882, "image_token_id": 258_880 }),
        );
        let processor = processor
            .with_defaults(json!({ "resample": 3, "do_normalize": false, "max_soft_tokens": 280 }));
        let tiling = Tiling::Budget {
            token_side: tower.token_side(),
            max_tokens: processor.count("max_soft_tokens", tower.most_tile_tokens())?,
        };
        let token = config.require("image_token_id")?;
        let tokens = ImagePrompt {
            marker: token,
            placeholder: token,
            delimiters: vec![
                config.require("boi_token_id")?,
                config.require("eoi_token_id")?,
            ],
        };
        let text = config.text_model()?;
        Ok(Self {
            row_token: text.get("pad_token_id")?.unwrap_or(0),
            bidirectional: if text.has("use_bidirectional_attention") {
                bidirectional
            } else {
                Bidirectional::None
            },
            ..Self::new(Family::Gemma4, tower, tiling, &processor, tokens)?
        })
    }

    /// What each channel's bytes stand for in the tower's input.
    pub fn levels(&self) -> [[f32; 256]; 3] {
        [0, 1, 2].map(|channel| {
            std::array::from_fn(|byte| {
                ((byte as f64 * self.rescale_factor - self.mean[channel]) / self.std[channel])
                    as f32
            })
        })
    }

    /// The most tokens that one tile has.
    pub fn max_tile_tokens(&self) -> usize {
        match self.tiling {
            Tiling::Grid { side, .. } | Tiling::Square { side } => {
                (side / self.tower.token_side()).pow(2)
            }
            Tiling::Budget { max_tokens, .. } => max_tokens,
        }
    }

    /// What stands for an image of this size in a prompt.
    pub fn prompt(&self, size: [u32; 2]) -> Vec<PromptPart> {
        let layout = self.tiling.layout(size.map(|edge| edge as usize));
        let tile = PromptPart::Tile(
            layout
                .tile
                .map(|edge| edge / self.tower.token_side())
                .iter()
                .product(),
        );
        let text = |text: &str| PromptPart::Text(text.into());
        let delimiter = |index: usize| PromptPart::Token(self.tokens.delimiters[index]);
        match self.family {
            Family::Gemma3 => vec![text("\n\n"), delimiter(0), tile, delimiter(1), text("\n\n")],
            Family::Gemma4 => vec![delimiter(0), tile, delimiter(1)],
            Family::Idefics3 => {
                const BORDER: &str = "<fake_token_around_image>";
                let mut parts = Vec::new();
                if let Some([columns, rows]) = layout.grid {
                    for row in 1..=rows {
                        for column in 1..=columns {
                            parts.extend([
                                text(&format!("{BORDER}<row_{row}_col_{column}>")),
                                tile.clone(),
                            ]);
                        }
                        parts.push(text("\n"));
                    }
                    parts.push(text("\n"));
                }
                parts.extend([text(&format!("{BORDER}<global-img>")), tile, text(BORDER)]);
                parts
            }
        }
    }
}
