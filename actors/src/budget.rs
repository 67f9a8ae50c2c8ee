//! A limit on host memory, which its users reserve from before they allocate.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// A number of bytes, and how many of them are reserved.
#[derive(Debug)]
pub struct MemoryBudget {
    limit: usize,
    used: AtomicUsize,
}

/// Bytes of a [`MemoryBudget`]. They go back when this is dropped.
#[derive(Debug)]
#[must_use]
pub struct Reservation {
    budget: Arc<MemoryBudget>,
    bytes: usize,
}

impl MemoryBudget {
    /// A budget of which nothing is reserved.
    pub fn new(limit_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            limit: limit_bytes,
            used: AtomicUsize::new(0),
        })
    }

    /// The size of the budget, in bytes.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The bytes that are reserved.
    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    /// A reservation of no bytes, which can grow.
    pub fn empty_reservation(self: &Arc<Self>) -> Reservation {
        Reservation {
            budget: self.clone(),
            bytes: 0,
        }
    }

    /// Reserves `bytes`, unless that would pass the limit.
    pub fn try_reserve(self: &Arc<Self>, bytes: usize) -> Option<Reservation> {
        let mut reservation = self.empty_reservation();
        reservation.try_resize(bytes).then_some(reservation)
    }
}

impl Reservation {
    /// The size of the reservation.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Changes the size, unless growing would pass the limit. Says whether it did.
    pub fn try_resize(&mut self, bytes: usize) -> bool {
        let Some(growth @ 1..) = bytes.checked_sub(self.bytes) else {
            self.resize(bytes);
            return true;
        };
        let MemoryBudget { limit, used } = &*self.budget;
        let grow = |used: usize| used.checked_add(growth).filter(|total| total <= limit);
        let has_grown = used
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, grow)
            .is_ok();
        if has_grown {
            self.bytes = bytes;
        }
        has_grown
    }

    /// Changes the size even if that passes the limit, for memory that is already in use.
    pub fn resize(&mut self, bytes: usize) {
        let used = &self.budget.used;
        match bytes.checked_sub(self.bytes) {
            Some(growth) => used.fetch_add(growth, Ordering::Relaxed),
            None => used.fetch_sub(self.bytes - bytes, Ordering::Relaxed),
        };
        self.bytes = bytes;
    }

    /// Moves `bytes` into a reservation of their own. What this one lacks is taken from the budget,
    /// even past its limit.
    pub fn split_off(&mut self, bytes: usize) -> Self {
        self.resize(self.bytes.max(bytes));
        self.bytes -= bytes;
        Self {
            budget: self.budget.clone(),
            bytes,
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reservations_add_up_and_only_growth_is_refused() {
        let budget = MemoryBudget::new(100);
        let mut first = budget.try_reserve(70).unwrap();
        assert!(budget.try_reserve(31).is_none() && !first.try_resize(101));
        let second = first.split_off(120);
        assert_eq!((first.bytes(), budget.used()), (0, 120));
        assert!(first.try_resize(0) && !first.try_resize(1));
        drop((first, second));
        assert_eq!(budget.used(), 0);
    }
}
