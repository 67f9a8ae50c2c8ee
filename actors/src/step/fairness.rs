//! Divides a step's sequences and its prompt tokens among tenants by weight. `batching.rs` then divides
//! each tenant's part among its tickets.
//!
//! This is start-time fair queueing. Each tenant has a virtual time, which advances by what it gets over its
//! weight, and the earliest is served next. A tenant that has been idle starts at the present, so it saves up nothing.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::tenant::TenantId;

/// The virtual time that one unit takes at weight 1.
const UNIT_TIME: u64 = 1 << 16;

/// How much of a resource one tenant could use in this step.
#[derive(Debug, Clone, Copy)]
pub(super) struct Demand {
    pub tenant: TenantId,
    pub weight: u32,
    pub amount: usize,
}

/// The virtual times for one resource.
#[derive(Default)]
pub(super) struct FairQueue {
    /// By tenant.
    times: Vec<u64>,
    /// The earliest time among the tenants that last wanted more than they got.
    now: u64,
}

impl FairQueue {
    fn start_time(&self, tenant: TenantId) -> u64 {
        self.times
            .get(tenant)
            .map_or(self.now, |time| self.now.max(*time))
    }

    /// What each demand gets of `budget`, which is handed out `quantum` at a time. This charges nobody.
    pub fn divide(&self, demands: &[Demand], mut budget: usize, quantum: usize) -> Vec<usize> {
        if demands.iter().map(|demand| demand.amount).sum::<usize>() <= budget {
            return demands.iter().map(|demand| demand.amount).collect();
        }
        let mut granted = vec![0; demands.len()];
        let starts = demands
            .iter()
            .enumerate()
            .filter(|(_, demand)| demand.amount > 0);
        let mut next = BinaryHeap::from_iter(
            starts.map(|(index, demand)| Reverse((self.start_time(demand.tenant), index))),
        );
        while budget > 0
            && let Some(Reverse((time, index))) = next.pop()
        {
            let demand = demands[index];
            let amount = quantum.min(budget).min(demand.amount - granted[index]);
            granted[index] += amount;
            budget -= amount;
            if granted[index] < demand.amount {
                next.push(Reverse((time + duration(amount, demand.weight), index)));
            }
        }
        granted
    }

    /// Advances the tenants' times by what they were granted.
    pub fn charge(&mut self, demands: &[Demand], granted: &[usize]) {
        let mut earliest_unmet = None;
        let mut latest = self.now;
        for (demand, &amount) in demands.iter().zip(granted) {
            let time = self.start_time(demand.tenant) + duration(amount, demand.weight);
            if self.times.len() <= demand.tenant {
                self.times.resize(demand.tenant + 1, 0);
            }
            self.times[demand.tenant] = time;
            latest = latest.max(time);
            if amount < demand.amount {
                earliest_unmet =
                    Some(earliest_unmet.map_or(time, |earliest: u64| earliest.min(time)));
            }
        }
        // If all got what they could use, the capacity was spare, and nobody owes anything for it.
        self.now = earliest_unmet.unwrap_or(latest);
    }
}

fn duration(amount: usize, weight: u32) -> u64 {
    amount as u64 * UNIT_TIME / u64::from(weight)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn totals(
        queue: &mut FairQueue,
        weights_and_amounts: &[(u32, usize)],
        steps: usize,
    ) -> Vec<usize> {
        let demand = |(tenant, &(weight, amount))| Demand {
            tenant,
            weight,
            amount,
        };
        let demands = Vec::from_iter(weights_and_amounts.iter().enumerate().map(demand));
        let mut totals = vec![0; demands.len()];
        for _ in 0..steps {
            let granted = queue.divide(&demands, 10, 5);
            queue.charge(&demands, &granted);
            for (total, amount) in totals.iter_mut().zip(granted) {
                *total += amount;
            }
        }
        totals
    }

    #[test]
    fn busy_tenants_share_by_weight_and_take_what_others_leave() {
        let queue = &mut FairQueue::default();
        assert_eq!(totals(queue, &[(3, 99), (1, 99)], 100), [750, 250]);
        assert_eq!(totals(queue, &[(3, 1), (1, 99)], 100), [100, 900]);
    }

    #[test]
    fn a_tenant_neither_saves_up_while_idle_nor_pays_for_spare_capacity() {
        let queue = &mut FairQueue::default();
        assert_eq!(totals(queue, &[(1, 99), (1, 0)], 100), [1000, 0]);
        assert_eq!(totals(queue, &[(1, 9), (1, 1)], 100), [900, 100]);
        assert_eq!(totals(queue, &[(1, 99), (1, 99)], 1), [5, 5]);
    }
}
