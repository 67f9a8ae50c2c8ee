//! Which dispatch mode a runtime uses, and why.

use actorlm_backends::{Capacity, Dispatch};

use crate::Error;

#[derive(Debug, Clone)]
pub(crate) struct DispatchChoice {
    pub mode: Dispatch,
    /// Why this mode is used, as a clause that can follow "because".
    pub reason: String,
}

impl DispatchChoice {
    /// If the device is not batch-invariant in the mode that was asked for, its default mode is used.
    pub fn at_start(asked: Option<Dispatch>, capacity: &Capacity) -> Self {
        let mode = capacity.default_dispatch;
        match asked.map(|asked| Self::asked(asked, capacity)) {
            Some(Ok(dispatch_choice)) => dispatch_choice,
            Some(Err(refusal)) => {
                tracing::warn!("{refusal}");
                Self {
                    mode,
                    reason: capacity.batch_invariance_fault.clone().unwrap_or_default(),
                }
            }
            None => Self {
                mode,
                reason: "it is this device's default".into(),
            },
        }
    }

    pub fn asked(mode: Dispatch, capacity: &Capacity) -> Result<Self, Error> {
        match &capacity.batch_invariance_fault {
            Some(fault) if mode == Dispatch::Batched => Err(Error::invalid(
                "dispatch",
                mode,
                format!("serial or streams on this device, as {fault}"),
            )),
            _ => Ok(Self {
                mode,
                reason: "it was asked for".into(),
            }),
        }
    }
}
