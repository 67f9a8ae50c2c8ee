//! The operations that an agent performs, and seeded mixes of them. Nothing here touches a runtime.

use actorlm::serve::proto::actorlm::Sampling;
use fastrand::Rng;
use serde::{Deserialize, Serialize};

/// How many texts there are that sessions share the beginnings of.
const COMMON_TEXTS: u64 = 3;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum TokenSource {
    Seeded { seed: u64, len: u16 },
    Tokens(Vec<u32>),
}

impl TokenSource {
    pub fn tokens(&self, vocab_size: u32) -> Vec<u32> {
        match self {
            Self::Seeded { seed, len } => {
                let mut random = Rng::with_seed(*seed);
                (0..*len).map(|_| random.u32(..vocab_size)).collect()
            }
            Self::Tokens(tokens) => tokens.clone(),
        }
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SamplingPreset {
    Greedy,
    Nucleus(u64),
    Penalised(u64),
}

impl SamplingPreset {
    pub fn sampling(self, max_tokens: u32) -> Sampling {
        let plain = Sampling {
            max_tokens: Some(max_tokens),
            ignore_eos: true,
            ..Sampling::default()
        };
        match self {
            Self::Greedy => plain,
            Self::Nucleus(seed) => Sampling {
                seed: Some(seed),
                temperature: Some(0.8),
                top_p: Some(0.9),
                ..plain
            },
            Self::Penalised(seed) => Sampling {
                seed: Some(seed),
                temperature: Some(1.0),
                top_k: Some(40),
                repetition_penalty: Some(1.2),
                frequency_penalty: Some(0.3),
                ..plain
            },
        }
    }
}

/// A fault that is injected into one session.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SessionFault {
    Panic,
    Kill,
    Park,
    Cancel,
    Pause,
    /// The reader stops reading for a while.
    Stall,
    /// The reader drops the reply.
    HangUp,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum Op {
    /// Closes the session, if there is one, and opens an empty one.
    Open,
    /// The caller may give up after so many microseconds.
    Append {
        text: TokenSource,
        #[serde(rename = "patience")]
        timeout: Option<u64>,
    },
    /// The fault comes after so many tokens.
    Generate {
        text: TokenSource,
        style: SamplingPreset,
        max_tokens: u32,
        #[serde(rename = "mishap")]
        fault: Option<(SessionFault, usize)>,
    },
    /// Begins an empty session with a question about the picture that has this seed.
    Look {
        picture: u64,
        style: SamplingPreset,
        max_tokens: u32,
    },
    /// Keeps this many percent of the history.
    Rewind {
        percent: u8,
    },
    /// Goes on in a fork.
    Fork,
    /// Goes on in a copy that has been through a file.
    Reload,
    /// Damages a snapshot at a place that follows from this, and tries to load it.
    LoadCorrupt {
        place: u64,
    },
    BadRequest,
    #[serde(rename = "suffer")]
    InjectFault {
        #[serde(rename = "mishap")]
        fault: SessionFault,
    },
    Idle {
        millis: u64,
    },
}

/// Generates one agent's operations. They follow from the seed alone, whatever their outcomes are.
pub struct Workload {
    random: Rng,
    context: usize,
    /// The most that the history can be by now.
    len: usize,
    /// The longest prompt with a picture, if the model can see.
    picture_tokens: Option<usize>,
}

impl Workload {
    pub fn new(seed: u64, context: usize, picture_tokens: Option<usize>) -> Self {
        Self {
            random: Rng::with_seed(seed),
            context,
            len: usize::MAX,
            picture_tokens,
        }
    }

    /// Often the start of a common text, so that sessions begin alike and repeat themselves.
    fn text(&mut self) -> TokenSource {
        let longest = self.context.min(4096) / if self.random.u8(..12) == 0 { 4 } else { 48 };
        let seed = if self.random.bool() {
            self.random.u64(..COMMON_TEXTS)
        } else {
            self.random.u64(..1 << 53)
        };
        let len = self.random.usize(1..=longest.max(1));
        self.len += len;
        TokenSource::Seeded {
            seed,
            len: len as u16,
        }
    }

    /// A few replies outrun a reader's credit.
    fn generate(&mut self, faults: &[SessionFault]) -> Op {
        let longest = self.context.min(1024) / if self.random.u8(..16) == 0 { 8 } else { 64 };
        let max_tokens = self.random.usize(1..=longest.max(1));
        let seed = self.random.u64(..1 << 53);
        self.len += max_tokens;
        Op::Generate {
            text: self.text(),
            style: [
                SamplingPreset::Greedy,
                SamplingPreset::Nucleus(seed),
                SamplingPreset::Penalised(seed),
            ][self.random.usize(..3)],
            max_tokens: max_tokens as u32,
            fault: self
                .random
                .choice(faults)
                .copied()
                .filter(|_| self.random.u8(..6) == 0)
                .map(|fault| (fault, self.random.usize(..max_tokens))),
        }
    }

    /// Half of the sessions begin with a picture, which is often a common one.
    fn look(&mut self) -> Option<Op> {
        let prompt = self
            .picture_tokens
            .filter(|_| self.len == 0 && self.random.bool())?;
        let picture = self.random.u64(..1 << 53);
        let max_tokens = self.random.u32(1..8);
        self.len = prompt + max_tokens as usize;
        Some(Op::Look {
            picture: if self.random.bool() {
                picture % (2 * COMMON_TEXTS)
            } else {
                picture
            },
            style: SamplingPreset::Nucleus(picture),
            max_tokens,
        })
    }

    fn open(&mut self) -> Op {
        self.len = 0;
        Op::Open
    }

    /// Long conversations with every operation, and with `has_faults`, every fault.
    pub fn chaos(&mut self, has_faults: bool) -> Op {
        use SessionFault::*;
        if let Some(look) = self.look() {
            return look;
        }
        match self.random.u8(..100) {
            _ if self.len > self.context / 2 => self.open(),
            0..20 => Op::Append {
                text: self.text(),
                timeout: (has_faults && self.random.u8(..10) == 0).then(|| self.random.u64(..5000)),
            },
            20..30 => Op::Rewind {
                percent: self.random.u8(..=100),
            },
            30..40 => Op::Fork,
            40..42 => Op::Reload,
            42..45 => Op::Idle {
                millis: self.random.u64(..300),
            },
            45..50 if has_faults => Op::InjectFault {
                fault: [Panic, Kill, Park, Park][self.random.usize(..4)],
            },
            50..53 if has_faults => Op::BadRequest,
            53 if has_faults => Op::LoadCorrupt {
                place: self.random.u64(..1 << 53),
            },
            _ => self.generate(if has_faults {
                &[Panic, Kill, Cancel, Pause, Stall, HangUp, HangUp]
            } else {
                &[]
            }),
        }
    }

    /// Sessions that live for a few operations.
    pub fn churn(&mut self) -> Op {
        if let Some(look) = self.look() {
            return look;
        }
        match self.random.u8(..10) {
            _ if self.len > self.context / 2 => self.open(),
            0..3 => self.open(),
            3..6 => Op::Fork,
            6 => Op::Append {
                text: self.text(),
                timeout: None,
            },
            _ => self.generate(&[SessionFault::HangUp]),
        }
    }

    /// A plain turn.
    pub fn turn(&mut self) -> Op {
        self.len = 0;
        self.generate(&[])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_fixes_the_workload() {
        let generate = |seed| {
            let mut workload = Workload::new(seed, 1024, Some(100));
            serde_json::to_string(&Vec::from_iter((0..500).map(|_| workload.chaos(true)))).unwrap()
        };
        assert!(generate(1) == generate(1) && generate(1) != generate(2));
        assert_eq!(
            serde_json::to_string(&serde_json::from_str::<Vec<Op>>(&generate(3)).unwrap()).unwrap(),
            generate(3)
        );
    }
}
