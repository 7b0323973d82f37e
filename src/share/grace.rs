//! Files that were open when the node last stopped. They are held until their clients can be back.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::Share;
use super::record::Node;

impl Share {
    /// Files that were open before the start, and that no client has come back to, count as closed.
    pub fn end_grace(&self) {
        self.let_go_of_held(|_| true);
    }

    /// Whether files were being written before the start, and may have been closed since. A change
    /// that is made meanwhile would reach the origin ahead of them.
    pub fn awaits_writers(&self) -> bool {
        self.awaits_writers.load(Acquire)
    }

    /// As [`Self::end_grace`], but unlinked files stay, as their readers may yet come back.
    pub fn stop_awaiting_writers(&self) {
        if self.awaits_writers() {
            self.let_go_of_held(|node| node.place.is_some());
        }
    }

    fn let_go_of_held(&self, is_due: impl Fn(&Node) -> bool) {
        let mut state = self.state();
        let held = (state.nodes.values()).filter(|node| node.memory.is_held && is_due(node));
        let mut held = Vec::from_iter(held.map(|node| (node.ctime, node.ino)));
        held.sort_unstable();
        for (_, ino) in held {
            if let Ok(memory) = state.memory(ino) {
                memory.is_held = false;
            }
            state.let_go(ino);
        }
        self.awaits_writers.store(false, Release);
        self.queued.notify_one();
    }
}
