//! Whether this node may export a share and write to its source. In a cluster only one may.

use super::Share;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tenure {
    Held,
    /// It is not exported, and what was written goes on to the origin.
    Ending,
    /// It is not exported, and what was written stays on the drives.
    Lacking,
}

impl Share {
    pub fn tenure(&self) -> Tenure {
        *self.tenure.borrow()
    }

    pub fn is_exported(&self) -> bool {
        self.tenure() == Tenure::Held
    }

    pub fn set_tenure(&self, tenure: Tenure) {
        let was_exported = self.tenure.send_replace(tenure) == Tenure::Held;
        // A reactor reads through a view for as long as that is current, and asks nothing else.
        if was_exported && tenure != Tenure::Held {
            (self.state().nodes.values_mut()).for_each(|node| node.retire_view());
        }
    }

    /// Waits until it may write to the source.
    pub(super) async fn may_upload(&self) {
        // The sender lives as long as the share.
        let _ = (self.tenure.subscribe())
            .wait_for(|it| *it != Tenure::Lacking)
            .await;
    }
}
