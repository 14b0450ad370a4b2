//! A counting semaphore, which keeps the memory that threads use from growing with their number.

use std::sync::{Condvar, Mutex, PoisonError};

pub(crate) struct Budget {
    total: u64,
    taken: Mutex<u64>,
    returned: Condvar,
}

/// A part of the budget, which is given back when it is dropped.
pub(crate) struct Share<'a> {
    budget: &'a Budget,
    amount: u64,
}

impl Budget {
    pub const fn new(total: u64) -> Self {
        Self { total, taken: Mutex::new(0), returned: Condvar::new() }
    }

    /// Waits until there is room. A request for more than the total takes the whole budget.
    pub fn take(&self, amount: u64) -> Share<'_> {
        let amount = amount.min(self.total);
        let taken = self.taken.lock().unwrap_or_else(PoisonError::into_inner);
        let taken = self.returned.wait_while(taken, |taken| *taken + amount > self.total);
        *taken.unwrap_or_else(PoisonError::into_inner) += amount;
        Share { budget: self, amount }
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        *self.budget.taken.lock().unwrap_or_else(PoisonError::into_inner) -= self.amount;
        self.budget.returned.notify_all();
    }
}
