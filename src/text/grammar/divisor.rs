//! The size of a schema's `multipleOf`, which decides what it costs to enforce.

/// A `multipleOf`, as `digits / scale`.
#[derive(Clone, Copy)]
pub(super) struct Divisor {
    pub digits: f64,
    scale: f64,
}

impl Divisor {
    pub fn of(value: f64) -> Self {
        let mut divisor = Self {
            digits: value.abs(),
            scale: 1.0,
        };
        while divisor.digits.fract() > 0.0 {
            divisor.digits *= 10.0;
            divisor.scale *= 10.0;
        }
        divisor
    }

    /// The larger of each part.
    pub fn widest(left: Option<Self>, right: Option<Self>) -> Option<Self> {
        left.into_iter().chain(right).reduce(|left, right| Self {
            digits: left.digits.max(right.digits),
            scale: left.scale.max(right.scale),
        })
    }

    /// A bound on the least common multiple.
    pub fn common_multiple(self, other: Self) -> Self {
        let scale = self.scale.max(other.scale);
        Self {
            digits: self.digits * other.digits * scale,
            scale,
        }
    }
}
