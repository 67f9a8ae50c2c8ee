//! A model's [`Vision`]: it loads the tower onto the model's device on first use, and takes images through it.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use burn::prelude::Backend;
use burn::tensor::{StreamId, Tensor};
use burn_flex::{Flex, FlexDevice};

use super::decode::decode;
use super::settings::{Bidirectional, Settings};
use super::tiling::Patches;
use super::towers::{Chunking, Runner, Tower};
use super::{ENCODER_THREADS, EncodeError, ImageFile, ImagePrompt, Pacer, PromptPart, Vision};
use crate::budget::{KeepLargeBlocks, Ram};
use crate::model::{Op, TowerFiles};
use crate::threads::Threads;
use crate::{Device, Embeddings, Error, ImageInput, Model, families};

pub(super) struct Encoder {
    settings: Settings,
    files: TowerFiles,
    input: ImageInput,
    device: Device,
    threads: Option<usize>,
    /// A load that fails is tried again for the next image, as memory may have been freed by then.
    tower: Mutex<Option<Arc<dyn LoadedTower>>>,
}

fn chunking(device: Device) -> Chunking {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(_) => Chunking::Large {
            max_scores: 64 << 20,
        },
        // Every adapter can bind 128 MiB.
        #[cfg(feature = "wgpu")]
        Device::Wgpu => Chunking::Large {
            max_scores: 16 << 20,
        },
        _ => Chunking::Parallel,
    }
}

/// Flex's matrix product sums in another order with it.
fn has_avx512() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

impl Encoder {
    /// Changes `model` only if it succeeds.
    pub fn open(
        model: &mut Model,
        path: &Path,
        device: Device,
        threads: Option<usize>,
    ) -> Result<Self, String> {
        let unusable = |cause: Error| {
            let cause = cause.to_string().replace(
                " in config.json",
                " in config.json or the processor's config",
            );
            format!("the model's vision tower cannot be used ({cause})")
        };
        let files = model
            .tower_files()
            .ok_or("images need a model in safetensors files, with its vision tower")?;
        let config = families::read_config(path).map_err(unusable)?;
        let Some(settings) = Settings::read(&config, path).map_err(unusable)? else {
            return Err(match config.has("vision_config") {
                true => "this model's vision tower is not implemented; for images use SmolVLM, Gemma 3 or Gemma 4".into(),
                false => "this model reads only text; for images use SmolVLM, Gemma 3 or Gemma 4".into(),
            });
        };
        let program = &mut model.program;
        let tokens = &settings.tokens;
        let ids = [tokens.marker, tokens.placeholder, settings.row_token]
            .into_iter()
            .chain(tokens.delimiters.iter().copied());
        if files.find_prefix(settings.tower.prefixes()).is_none() {
            return Err("this copy of the model lacks the weights of its vision tower; for images use one that has them".into());
        } else if let Some(id) = ids.max().filter(|&id| id as usize >= program.vocab_size) {
            return Err(format!(
                "the model's token {id} for images is outside its vocabulary; correct its config.json"
            ));
        }
        let Op::Embedding { table, .. } = program.ops()[0] else {
            unreachable!("only an embedding has no operands")
        };
        let tile_tokens = settings.max_tile_tokens();
        let input = ImageInput {
            width: program.matrices[table.0].cols,
            token: settings.row_token,
            block_tokens: if settings.bidirectional == Bidirectional::None {
                0
            } else {
                tile_tokens
            },
            tower_bytes: files.f32_bytes()
                + ENCODER_THREADS as u64
                    * settings.tower.scratch_bytes(tile_tokens, &chunking(device)),
            digest: files
                .digest(&format!(
                    "{settings:?} {}",
                    device == Device::Cpu && has_avx512()
                ))
                .map_err(unusable)?,
        };
        program.image_input = Some(input);
        for layer in &mut program.layers {
            let attention = layer.attention_mut();
            attention.sees_block = match settings.bidirectional {
                Bidirectional::None => false,
                Bidirectional::Sliding => attention.window.sliding().is_some(),
                Bidirectional::All => true,
            };
        }
        Ok(Self {
            settings,
            files,
            input,
            device,
            threads,
            tower: Mutex::new(None),
        })
    }

    fn tower(&self) -> Result<Arc<dyn LoadedTower>, Error> {
        let mut tower = self.tower.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(loaded) = &*tower {
            return Ok(loaded.clone());
        }
        self.files.check_lengths()?;
        let loaded = match self.device {
            #[cfg(feature = "cuda")]
            Device::Cuda(index) => {
                let (device, free_bytes) = crate::cuda::burn_device(index)?;
                self.load::<burn_cuda::Cuda>(device, free_bytes, None)?
            }
            #[cfg(feature = "wgpu")]
            Device::Wgpu => {
                let (device, free_bytes) = crate::wgpu::burn_device()?;
                self.load::<crate::wgpu::Burn>(device, free_bytes, None)?
            }
            _ => self.load::<Flex>(
                FlexDevice,
                Ram::now().available,
                Some(Threads::start(self.threads)?),
            )?,
        };
        tracing::info!(target: "actorlm::start", "loaded the vision tower, which takes up to {} MiB",
            self.input.tower_bytes >> 20
        );
        Ok(tower.insert(loaded).clone())
    }

    fn load<B: Backend>(
        &self,
        device: B::Device,
        free_bytes: u64,
        threads: Option<Threads>,
    ) -> Result<Arc<dyn LoadedTower>, Error> {
        if self.input.tower_bytes > free_bytes {
            return Err(Error::Memory(format!(
                "the vision tower takes {} MiB but the device has {} MiB free; lower --kv-budget",
                self.input.tower_bytes >> 20,
                free_bytes >> 20
            )));
        }
        let streams = Streams {
            device,
            patches: Mutex::default(),
        };
        let load = |()| {
            Tower::load(
                self.settings.tower,
                &self.files,
                self.input.width,
                &streams.device,
            )
        };
        streams.begin(0);
        let tower = B::memory_persistent_allocations(&streams.device, (), load)?;
        B::sync(&streams.device).map_err(failed)?;
        Ok(Arc::new(OnDevice::<B> {
            tower,
            chunking: chunking(self.device),
            threads,
            streams,
        }))
    }
}

impl Vision for Encoder {
    fn tokens(&self) -> &ImagePrompt {
        &self.settings.tokens
    }

    fn prompt(&self, image: &ImageFile) -> Vec<PromptPart> {
        self.settings.prompt(image.size())
    }

    fn unload(&self) {
        *self.tower.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    fn encode(&self, image: &ImageFile, pacer: &dyn Pacer) -> Result<Embeddings, EncodeError> {
        let _keep = KeepLargeBlocks::begin();
        let settings = &self.settings;
        let layout = settings
            .tiling
            .layout(image.size().map(|edge| edge as usize));
        let tiles = layout.cut(
            decode(image)
                .map_err(|cause| EncodeError::Damaged(format!("{cause} (it is the {image:?})")))?,
            settings.filter,
        );
        let levels = settings.levels();
        let mut patches = tiles
            .into_iter()
            .map(|tile| Patches::new(&tile, settings.tower.patch_side(), &levels));
        Ok(Embeddings::new(
            self.input.width,
            &self.tower()?.embed(&mut patches, pacer)?,
        ))
    }
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::DeviceFailed(format!("in the vision tower: {cause}"))
}

/// Hides which of burn's back ends a tower is on.
trait LoadedTower: Send + Sync {
    fn embed(
        &self,
        tiles: &mut (dyn Iterator<Item = Patches> + Send),
        pacer: &dyn Pacer,
    ) -> Result<Vec<f32>, EncodeError>;
}

struct OnDevice<B: Backend> {
    tower: Tower<B>,
    chunking: Chunking,
    threads: Option<Threads>,
    /// Declared last, as it frees what has been dropped.
    streams: Streams<B>,
}

/// burn gives each thread a stream with its own memory. A tower asks for buffers of exact sizes, which burn keeps for
/// reuse, as its usual pools take pages of gigabytes.
struct Streams<B: Backend> {
    device: B::Device,
    /// For each stream that has been used, the patches of its latest tile.
    patches: Mutex<HashMap<StreamId, usize>>,
}

impl<B: Backend> Streams<B> {
    /// Frees the calling thread's buffers, unless they suit a tile of so many patches.
    fn begin(&self, patches: usize) {
        let mut latest = self.patches.lock().unwrap_or_else(PoisonError::into_inner);
        if latest
            .insert(StreamId::current(), patches)
            .is_some_and(|before| before != patches)
        {
            B::memory_cleanup(&self.device);
        }
    }
}

impl<B: Backend> Drop for Streams<B> {
    fn drop(&mut self) {
        for stream in self
            .patches
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
            .keys()
        {
            stream.executes(|| {
                B::memory_cleanup(&self.device);
                let _ = B::sync(&self.device);
            });
        }
    }
}

impl<B: Backend> LoadedTower for OnDevice<B> {
    fn embed(
        &self,
        tiles: &mut (dyn Iterator<Item = Patches> + Send),
        pacer: &dyn Pacer,
    ) -> Result<Vec<f32>, EncodeError> {
        let device = &self.streams.device;
        let threads = self.threads.as_ref().map(|threads| &*threads.pool);

        let embed = |tiles: &mut (dyn Iterator<Item = Patches> + Send)| {
            let mut runner = Runner::new(device, &self.chunking, threads, pacer);
            let mut embedded = Vec::new();
            for patches in tiles {
                self.streams.begin(patches.count());
                embedded.push(self.tower.forward(&patches, &mut runner)?);
                runner.give_way()?;
            }
            let data = Tensor::cat(embedded, 0).try_into_data().map_err(failed)?;
            Ok(data.into_vec().map_err(failed)?)
        };
        B::memory_persistent_allocations(device, tiles, embed)
    }
}
