//! Starts a runtime: finds the model, checks the settings against it, loads it and starts the engine.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use actorlm_actors::{Drafting, Engine, MemoryBudget, SessionStore, Settings, Tenants};
use actorlm_backends::{DeviceChoice, DrafterConfig, LoadOptions, Model, is_gguf};

use super::blocking;
use super::hub_id::HubId;
use crate::storage::{Destination, StateFolder};
use crate::text::TextProcessor;
use crate::{Device, Error, ModelError, Progress, Runtime, RuntimeBuilder, Speculation};

/// A draft model's KV comes on top of the budget: this share of one that was given, or else these bytes.
const DRAFT_KV_SHARE: u64 = 8;
const DRAFT_KV_BYTES: u64 = 1 << 30;
/// By default, sessions' tokens and conversations may take this fraction of the host's memory.
const HISTORY_SHARE: u64 = 8;

/// Models whose files have been found, and which suit the settings.
struct Opened {
    choice: DeviceChoice,
    model: Model,
    text: Option<TextProcessor>,
    draft: Option<Model>,
}

impl RuntimeBuilder {
    /// Fetches the model if need be, and checks the settings against it without loading its weights.
    pub async fn check(&self) -> Result<(), Error> {
        self.open_model().await.map(drop)
    }

    async fn open_model(&self) -> Result<Opened, Error> {
        for (name, value, most) in [
            ("max_sessions", Some(self.max_sessions), 1 << 24),
            ("prefill_chunk", self.prefill_chunk, 1 << 15),
            ("threads", self.threads, 1 << 10),
            ("draft_tokens", self.draft_tokens, 15),
        ] {
            if let Some(value) = value {
                check_count(name, value, most)?;
            }
        }
        let device = self.device;
        let choice = blocking(move || actorlm_backends::choose(device)).await?;
        let (mut model, text) = self
            .read(&self.model, Some(choice.device).filter(|_| self.vision))
            .await?;
        model.set_kv_policy(self.kv_dtype, self.kv_window)?;
        if let Some(tokens) = self.max_context {
            check_count("max_context", tokens, model.max_context())?;
        }
        let mut draft = None;
        let mut has_drafter = self.speculation == Speculation::Mtp;
        if let Speculation::Model(name) = &self.speculation {
            if let Some(drafter) = self.find_drafter(name, &model).await? {
                model = blocking(move || model.with_drafter(&drafter)).await?;
                model.quantize_weights(self.weights);
                has_drafter = true;
            } else {
                let (draft_model, draft_text) = self.read(name, None).await?;
                if text
                    .as_ref()
                    .zip(draft_text)
                    .is_some_and(|(text, draft_text)| !text.agrees_with(&draft_text))
                {
                    return Err(Error::invalid(
                        "the draft model",
                        name,
                        "one with the same vocabulary as the model",
                    ));
                }
                draft = Some(draft_model);
            }
        }
        if let Some(tokens) = self
            .draft_tokens
            .filter(|_| !has_drafter && self.speculation != Speculation::Off)
        {
            return Err(Error::invalid(
                "draft_tokens",
                tokens,
                "left out, unless the drafter is mtp, a DFlash drafter or an assistant",
            ));
        }
        Ok(Opened {
            choice,
            model,
            text,
            draft,
        })
    }

    /// The config at `name`, if it is that of a drafter which reads `model`'s hidden states. Its weights are fetched only if it suits the model.
    async fn find_drafter(
        &self,
        name: &Path,
        model: &Model,
    ) -> Result<Option<DrafterConfig>, Error> {
        #[cfg(feature = "hub")]
        if !name.exists()
            && let Some(id) = hub_id(name)
        {
            return crate::hub::fetch_drafter(id, model, self.random_weights, &self.on_progress)
                .await;
        }
        if !name.join("config.json").exists() {
            return Ok(None);
        }
        let drafter = DrafterConfig::read(name)?;
        drafter
            .iter()
            .try_for_each(|drafter| model.check_drafter(drafter))?;
        Ok(drafter)
    }

    /// With a `vision_device`, the model is prepared to take images there if it can.
    async fn read(
        &self,
        name: &Path,
        vision_device: Option<Device>,
    ) -> Result<(Model, Option<TextProcessor>), Error> {
        let path = self.find_model(name).await?;
        let random_weights = self.random_weights;
        let drafts_with_mtp = self.speculation == Speculation::Mtp;
        let weights = self.weights;
        let threads = self.threads;
        let tokenizer = self.random_weights_tokenizer.clone();
        blocking(move || -> Result<_, Error> {
            let mut model = if random_weights {
                Model::with_random_weights(&path)?
            } else {
                Model::open(&path)?
            };
            if drafts_with_mtp {
                model = model.with_mtp(&path)?;
            }
            model.quantize_weights(weights);
            let mut text = match model.take_gguf_metadata() {
                _ if random_weights => tokenizer
                    .map(|folder| TextProcessor::open(&folder, model.vocab_size()))
                    .transpose()?,
                Some(metadata) => Some(TextProcessor::from_gguf(metadata, model.vocab_size())?),
                None => Some(TextProcessor::open(&path, model.vocab_size())?),
            };
            if let Some(text) = &mut text {
                text.set_vision(match vision_device {
                    Some(device) => model.open_vision(&path, device, threads),
                    None => Err("images are switched off; start without --no-vision".into()),
                });
            }
            Ok((model, text))
        })
        .await
    }

    /// Fetches the model if need be, loads it, and starts the supervisor.
    pub async fn start(self) -> Result<Runtime, Error> {
        let Opened {
            choice: DeviceChoice { device, reason },
            model,
            text,
            draft,
        } = self.open_model().await?;
        let (fingerprint, model) =
            blocking(move || model.fingerprint().map(|fingerprint| (fingerprint, model))).await?;
        let max_context = self.max_context.unwrap_or(model.max_context());

        let folder = self.state_dir;
        let text = text.map(Arc::new);
        let destination = Destination {
            fingerprint: fingerprint.clone(),
            text: text.clone(),
            vocab_size: model.vocab_size(),
            max_history: max_context,
            migrates: self.migrates_state,
        };
        let tenants = Arc::<Tenants>::default();
        let stored_tenants = tenants.clone();
        let opened = blocking(move || {
            folder
                .map(|folder| StateFolder::open(&folder, &destination, stored_tenants))
                .transpose()
        });
        let (state, stored_sessions) = opened.await?.unzip();
        let state = state.map(Arc::new);
        let history_bytes = self
            .history_budget
            .unwrap_or_else(|| actorlm_backends::host_memory_bytes() / HISTORY_SHARE);
        let history_budget = MemoryBudget::new(history_bytes as usize);
        let options = LoadOptions {
            kv_budget: self.kv_budget,
            host_budget: self.host_budget,
            max_context,
            max_sessions: self.max_sessions,
            prefill_chunk: self.prefill_chunk,
            threads: self.threads,
        };
        let settings = Settings {
            device_reason: reason,
            vision: text.as_ref().map_or_else(
                || Err("a model with random weights takes no images".into()),
                |text| text.vision(),
            ),
            dispatch: self.dispatch,
            max_sessions: self.max_sessions,
            prefix_sharing: self.prefix_sharing,
            park_after: self.park_after,
            expire_after: self.expire_after,
            allow_faults: self.allow_faults,
            parent: self.parent,
            store: state
                .as_ref()
                .map(|state| state.queue() as Arc<dyn SessionStore>),
            stored_sessions: stored_sessions.unwrap_or_default(),
            tenants,
            history_budget: history_budget.clone(),
        };
        let open = move || {
            let progress = |done, total| (self.on_progress)(Progress::Load { done, total });
            // The draft model comes first, as the model's default budget takes what is left.
            let drafting = match draft {
                Some(draft) => Drafting::Model {
                    backend: actorlm_backends::open(
                        device,
                        &draft,
                        &draft_options(&draft, options),
                        &progress,
                    )?,
                    is_timed: self.times_drafts,
                },
                None if self.speculation == Speculation::Ngram => Drafting::Ngram,
                None if self.speculation == Speculation::Off => Drafting::Off,
                None => Drafting::OnDevice {
                    is_timed: self.times_drafts,
                    fixed_length: self.draft_tokens,
                },
            };
            Ok((
                actorlm_backends::open(device, &model, &options, &progress)?,
                drafting,
            ))
        };
        let engine = Engine::start(settings, open).await?;
        Ok(Runtime::new(
            engine,
            text,
            fingerprint,
            state,
            history_budget,
        ))
    }

    async fn find_model(&self, name: &Path) -> Result<PathBuf, Error> {
        if name.is_dir() || is_gguf(name) {
            return Ok(name.into());
        }
        let not_found = |advice: &str| {
            Error::from(ModelError::NotFound {
                name: name.into(),
                cure: advice.into(),
            })
        };
        if name.exists() {
            return Err(not_found(
                "it is a file, and not GGUF; give the folder that holds config.json",
            ));
        }
        let Some(id) = hub_id(name) else {
            return Err(not_found(
                "give a folder, a GGUF file, or a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct",
            ));
        };
        #[cfg(feature = "hub")]
        return crate::hub::fetch(id, self.random_weights, &self.on_progress).await;
        #[cfg(not(feature = "hub"))]
        Err(not_found(&format!(
            "give a folder, or build with the `hub` feature to download {id}"
        )))
    }
}

fn hub_id(name: &Path) -> Option<HubId<'_>> {
    // A missing file such as models/x.gguf would pass for a hub id.
    HubId::parse(name.to_str()?).filter(|id| !id.name.to_lowercase().ends_with(".gguf"))
}

fn draft_options(draft: &Model, options: LoadOptions) -> LoadOptions {
    let least = draft.least_kv_bytes();
    LoadOptions {
        kv_budget: Some(
            options
                .kv_budget
                .map_or(DRAFT_KV_BYTES, |bytes| bytes / DRAFT_KV_SHARE)
                .max(least),
        ),
        host_budget: Some(0),
        max_context: options.max_context.min(draft.max_context()),
        ..options
    }
}

fn check_count(name: &'static str, value: usize, most: usize) -> Result<(), Error> {
    if (1..=most).contains(&value) {
        Ok(())
    } else {
        Err(Error::invalid(name, value, format!("from 1 to {most}")))
    }
}
