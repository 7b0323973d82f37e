//! Decides whether a host's request for a connection can be met.

use crate::nvme::rdma::{Accept, Refusal, Request};
use crate::target::connect::allows_sq_size;

/// `reads` is how many RDMA READs the host lets us have in flight. Connect's data needs one.
pub fn judge(private: &[u8], reads: u8) -> Result<Accept, Refusal> {
    let request = Request::parse(private)?;
    let sq_size = request.sq_size.get();
    if !allows_sq_size(request.queue.get(), sq_size) {
        Err(Refusal::SqSize)
    } else if request.receive_entries.get() < sq_size {
        Err(Refusal::ReceiveEntries)
    } else if reads == 0 {
        Err(Refusal::InboundReads)
    } else {
        Ok(Accept {
            receive_entries: (sq_size + 1).into(),
            ..Accept::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn a_request_is_refused_for_the_field_that_is_wrong() {
        let ask = |queue: u16, sq_size: u16, receive_entries: u16, reads| {
            let request = Request {
                queue: queue.into(),
                sq_size: sq_size.into(),
                receive_entries: receive_entries.into(),
                ..Request::default()
            };
            judge(request.as_bytes(), reads).map(|accept| accept.receive_entries.get())
        };
        assert_eq!(ask(0, 31, 32, 16), Ok(32));
        assert_eq!(ask(1, 1023, 1023, 1), Ok(1024));
        assert_eq!(ask(0, 127, 128, 16), Err(Refusal::SqSize));
        assert_eq!(ask(1, 0, 128, 16), Err(Refusal::SqSize));
        assert_eq!(ask(1, u16::MAX, u16::MAX, 16), Err(Refusal::SqSize));
        assert_eq!(ask(1, 127, 126, 16), Err(Refusal::ReceiveEntries));
        assert_eq!(ask(1, 127, 128, 0), Err(Refusal::InboundReads));
        assert_eq!(judge(&[], 16), Err(Refusal::Length));
    }
}
