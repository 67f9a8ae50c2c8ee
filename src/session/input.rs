//! What can be appended to a history.

/// Raw text or token ids. Special tokens spelled in raw text are read as those tokens, and at the
/// start of a history it gets the tokenizer's beginning-of-sequence token.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Input {
    /// Text for the model's tokenizer.
    Text(String),
    /// Token ids, taken as they are.
    Tokens(Vec<u32>),
}

macro_rules! input_from {
    ($variant:ident: $($source:ty),+) => {$(
        impl From<$source> for Input {
            fn from(source: $source) -> Self {
                Self::$variant(source.to_owned())
            }
        }
    )+};
}

input_from!(Text: &str, &String);
input_from!(Tokens: &[u32], &Vec<u32>);

impl From<String> for Input {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<Vec<u32>> for Input {
    fn from(tokens: Vec<u32>) -> Self {
        Self::Tokens(tokens)
    }
}

impl<const N: usize> From<[u32; N]> for Input {
    fn from(tokens: [u32; N]) -> Self {
        Self::Tokens(tokens.into())
    }
}
