//! Which dispatch mode a runtime uses, and why.

use actorlm_backends::{Capacity, Dispatch};

use crate::Error;

#[derive(Debug, Clone)]
pub(crate) struct Dispatching {
    pub mode: Dispatch,
    /// It completes "this mode, because".
    pub reason: String,
}

impl Dispatching {
    /// A mode that the device cannot run exactly gives way to its default.
    pub fn at_start(asked: Option<Dispatch>, capacity: &Capacity) -> Self {
        let mode = capacity.default_dispatch;
        match asked.map(|asked| Self::asked(asked, capacity)) {
            Some(Ok(dispatching)) => dispatching,
            Some(Err(refusal)) => {
                tracing::warn!("{refusal}");
                Self {
                    mode,
                    reason: capacity.batching_fault.clone().unwrap_or_default(),
                }
            }
            None => Self {
                mode,
                reason: "it is this device's default".into(),
            },
        }
    }

    pub fn asked(mode: Dispatch, capacity: &Capacity) -> Result<Self, Error> {
        match &capacity.batching_fault {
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
