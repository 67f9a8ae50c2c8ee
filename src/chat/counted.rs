//! The immutable parts of a conversation. Forks share them, and each is charged to the history budget
//! once, for as long as any session holds it.

use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use actorlm_actors::Reservation;

use crate::chat::json::JsonSize;

/// What can be [`Counted`].
pub(crate) trait Measured {
    fn measure(&self) -> JsonSize;

    /// Whether a chat template could not tell the two apart.
    fn is_same(&self, other: &Self) -> bool;
}

/// A shared value that knows its size.
#[derive(Debug)]
pub(crate) struct Counted<T>(Arc<Inner<T>>);

#[derive(Debug)]
struct Inner<T> {
    value: T,
    size: JsonSize,
    /// Set when the value first joins a session.
    charge: OnceLock<Reservation>,
    tokens: OnceLock<usize>,
}

impl<T: Measured> Counted<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(Inner {
            size: value.measure(),
            value,
            charge: OnceLock::new(),
            tokens: OnceLock::new(),
        }))
    }

    pub fn size(&self) -> JsonSize {
        self.0.size
    }

    /// About how many tokens it is, once that has been needed.
    pub fn tokens(&self) -> &OnceLock<usize> {
        &self.0.tokens
    }

    /// The bytes that it takes, unless they have been charged.
    pub fn uncharged_bytes(&self) -> usize {
        match self.0.charge.get() {
            Some(_) => 0,
            None => self.0.size.heap_bytes(),
        }
    }

    /// Takes its [`uncharged_bytes`](Self::uncharged_bytes) out of `reservation`.
    pub fn charge(&self, reservation: &mut Reservation) {
        let bytes = self.0.size.heap_bytes();
        self.0.charge.get_or_init(|| reservation.split_off(bytes));
    }

    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0.value.is_same(&other.0.value)
    }

    /// Shares `other` instead, if that is the same.
    pub fn deduplicate(&mut self, other: &Self) {
        if self.is_same(other) {
            *self = other.clone();
        }
    }
}

impl<T> Clone for Counted<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Measured + Default> Default for Counted<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Deref for Counted<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.value
    }
}
