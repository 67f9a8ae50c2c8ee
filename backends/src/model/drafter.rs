//! Joins a model and a drafter that reads its hidden states.

use std::path::{Path, PathBuf};

use super::checkpoint::Checkpoint;
use super::weights::{Source, WeightFiles};
use super::{Model, take_formats};
use crate::Error;
use crate::families::{self, Config, drafters};

/// Sets a drafter's tensors apart from the model's. No checkpoint has a slash in a name.
pub(crate) const DRAFTER_PREFIX: &str = "drafter/";

/// The `config.json` of a DFlash drafter or of a Gemma 4 assistant.
pub struct DrafterConfig {
    folder: PathBuf,
    config: Config,
}

impl DrafterConfig {
    /// Reads a folder's `config.json`. It gives `None` if that is a model's own.
    pub fn read(folder: &Path) -> Result<Option<Self>, Error> {
        let config = families::read_config(folder)?;
        Ok(drafters::is_drafter(&config)?.then(|| Self {
            folder: folder.into(),
            config,
        }))
    }
}

impl Model {
    /// Checks that the drafter was made for a model of this shape. It reads no weights.
    pub fn check_drafter(&self, drafter: &DrafterConfig) -> Result<(), Error> {
        drafters::attach(&self.program, drafter.config.clone()).map(drop)
    }

    /// Adds a drafter, whose weights are random if the model's are. The KV policy must have been set, and any vision tower opened.
    pub fn with_drafter(self, drafter: &DrafterConfig) -> Result<Self, Error> {
        let mut program = drafters::attach(&self.program, drafter.config.clone())?;
        program.image_input = self.program.image_input;
        let source = match self.source {
            Source::Random => Source::Random,
            Source::Files(files) => {
                let checkpoint =
                    Checkpoint::open(&drafter.folder, families::quantization(&drafter.config)?)?;
                let files = WeightFiles::WithDrafter(Box::new(files), checkpoint);
                take_formats(&mut program, &files, self.program.matrices.len())?;
                Source::Files(files)
            }
        };
        Ok(Self {
            program,
            source,
            ..self
        })
    }
}
