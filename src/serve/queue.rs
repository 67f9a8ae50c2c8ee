//! The request queue: how many appends and generations are in progress, in all and for each tenant.
//!
//! A place cannot be taken back from a request. So with tenants, a part of the queue is kept for those that
//! hold less than their share, and the rest goes to whoever comes first.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use actorlm_actors::Tenant;
use parking_lot::Mutex;

use super::{ApiError, ErrorKind, Settings};
use crate::TenantLimit;

/// With tenants, one place in this many is kept back.
const RESERVE_DIVISOR: usize = 8;

pub(super) struct RequestQueue {
    limit: usize,
    /// The places that any tenant may take.
    open: usize,
    places: Mutex<Places>,
}

#[derive(Default)]
struct Places {
    taken: usize,
    /// The tenants that hold any, by name.
    holders: HashMap<String, Holder>,
    total_weight: usize,
}

struct Holder {
    taken: usize,
    weight: usize,
}

/// Places in the queue, one for each reply, which are held for as long as the work lasts.
pub(super) struct QueuePermits {
    queue: Arc<RequestQueue>,
    tenant: Arc<Tenant>,
    count: usize,
    pub since: Instant,
}

impl RequestQueue {
    pub fn new(settings: &Settings) -> Arc<Self> {
        let limit = settings.max_queue;
        let reserve = if settings.tenants_file.is_some() {
            limit.div_ceil(RESERVE_DIVISOR)
        } else {
            0
        };
        Arc::new(Self {
            limit,
            open: limit - reserve,
            places: Mutex::default(),
        })
    }

    pub fn len(&self) -> usize {
        self.places.lock().taken
    }

    pub fn len_of(&self, tenant: &str) -> usize {
        self.places
            .lock()
            .holders
            .get(tenant)
            .map_or(0, |holder| holder.taken)
    }

    pub fn take(
        self: &Arc<Self>,
        tenant: &Arc<Tenant>,
        count: usize,
    ) -> Result<QueuePermits, ApiError> {
        let limit = self.limit;
        let own_limit = tenant.policy().max_requests.unwrap_or(usize::MAX);
        if count > limit {
            return Err(ApiError::invalid(format!(
                "the request has {count} choices and the whole queue holds {limit}; lower n or raise --max-queue"
            )));
        } else if count > own_limit {
            return Err(ApiError::invalid(format!(
                "the request has {count} choices and the tenant's max_requests is {own_limit}; lower n"
            )));
        }

        let places = &mut *self.places.lock();
        let holder = places.holders.get(tenant.name());
        let held = holder.map_or(0, |holder| holder.taken);
        let weight = holder.map_or(tenant.weight() as usize, |holder| holder.weight);
        let total_weight = places.total_weight + if held == 0 { weight } else { 0 };
        let share = self.open.saturating_mul(weight) / total_weight;
        let room = if held == 0 || held + count <= share {
            limit
        } else {
            self.open
        };
        if held + count > own_limit {
            return Err(tenant
                .refuse(TenantLimit::Requests, own_limit as u64)
                .into());
        } else if places.taken + count > room {
            let cause = match places.taken + count > limit {
                true => format!(
                    "the queue holds {limit} requests and has no room; try again, or raise --max-queue"
                ),
                false => {
                    "the tenant has its share of the queue; try again, or raise --max-queue".into()
                }
            };
            return Err(ApiError::new(ErrorKind::Exhausted, cause));
        }
        places.taken += count;
        places.total_weight = total_weight;
        places.holders.insert(
            tenant.name().into(),
            Holder {
                taken: held + count,
                weight,
            },
        );
        Ok(QueuePermits {
            queue: self.clone(),
            tenant: tenant.clone(),
            count,
            since: Instant::now(),
        })
    }
}

impl QueuePermits {
    /// Moves one place into permits of its own.
    pub fn split_one(&mut self) -> Self {
        self.count -= 1;
        Self {
            queue: self.queue.clone(),
            tenant: self.tenant.clone(),
            count: 1,
            since: self.since,
        }
    }
}

impl Drop for QueuePermits {
    fn drop(&mut self) {
        let places = &mut *self.queue.places.lock();
        let Some(holder) = places.holders.get_mut(self.tenant.name()) else {
            return;
        };
        places.taken -= self.count;
        holder.taken -= self.count;
        if holder.taken == 0 {
            places.total_weight -= holder.weight;
            places.holders.remove(self.tenant.name());
        }
    }
}

#[cfg(test)]
mod tests {
    use actorlm_actors::Tenants;

    use super::*;

    #[test]
    fn a_flood_leaves_room_for_others_and_loses_its_places_to_them_as_they_free_up() {
        let queue = RequestQueue::new(&Settings {
            max_queue: 16,
            tenants_file: Some("any".into()),
            ..Settings::default()
        });
        let tenants = Tenants::default();
        let [flood, other] = ["flood", "other"].map(|name| tenants.get_or_add(name).unwrap());
        let fill = |tenant| Vec::from_iter(std::iter::from_fn(|| queue.take(tenant, 1).ok()));

        let mut flooding = fill(&flood);
        let mut others = fill(&other);
        assert_eq!((flooding.len(), others.len()), (14, 2));
        for _ in 0..20 {
            flooding.pop();
            flooding.extend(fill(&flood));
            others.extend(fill(&other));
        }
        assert_eq!((flooding.len(), others.len()), (7, 7));
        drop((flooding, others));
        assert_eq!((queue.len(), queue.places.lock().total_weight), (0, 0));
    }
}
