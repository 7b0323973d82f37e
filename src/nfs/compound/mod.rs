//! Runs a compound (RFC 8881, 16.2): a request's bytes go in, and a reply's come out.
//!
//! Each operation appends its result to the reply. They are grouped by what they touch: `sessions`,
//! `names`, `opens` and `data`.

mod data;
mod names;
mod opens;
mod sessions;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use super::attributes::Bitmap;
use super::exports::{Node, ROOT, Tree};
use super::handle::Handle;
use super::limits::MAX_RECORD;
use super::memory::Charge;
use super::op::{Op, Preamble, Sequence, StateId, code};
use super::rpc::{self, Call, HEADER_BYTES, User, Verdict};
use super::session::Session;
use super::state::Asker;
use super::status::require;
use super::xdr::{Decoder, Encode, patch};
use super::{Service, Status};

/// A whole record, and the memory that it takes until it is sent.
pub struct Reply {
    pub bytes: Vec<u8>,
    pub charges: Vec<Charge>,
}

impl From<Vec<u8>> for Reply {
    fn from(bytes: Vec<u8>) -> Self {
        let charges = Vec::new();
        Self { bytes, charges }
    }
}

struct Compound<'a> {
    service: &'a Service,
    peer: IpAddr,
    caller: User,
    request_bytes: usize,
    ops: u32,
    /// The operations that have begun.
    begun: u32,
    /// The slot that it has made busy.
    slot: Option<(Arc<Session>, Sequence)>,
    /// It has run before, and this is its result if that was kept.
    retry: Option<Option<Vec<u8>>>,
    current: Option<Place>,
    saved: Option<Place>,
    output: Vec<u8>,
    charges: Vec<Charge>,
}

/// The current or saved file handle, and what goes with it.
#[derive(Clone)]
struct Place {
    tree: Tree,
    handle: Handle,
    /// Looked up when first needed, and dropped when the file changes.
    node: Option<Node>,
    state: Option<StateId>,
}

/// `request_bytes` is the length of the record that the call came in.
pub async fn run(service: &Service, peer: IpAddr, call: Call<'_>, request_bytes: usize) -> Reply {
    let mut input = call.arguments;
    let Ok(preamble) = Preamble::decode(&mut input) else {
        return Verdict::GARBAGE.reply(call.xid).into();
    };
    let mut output = Vec::with_capacity(512);
    rpc::begin(call.xid, &mut output);
    let count_at = output.u32(0).opaque(preamble.tag).len();
    output.u32(0);
    let mut compound = Compound {
        service,
        peer,
        caller: call.user,
        request_bytes,
        ops: preamble.ops,
        begun: 0,
        slot: None,
        retry: None,
        current: None,
        saved: None,
        output,
        charges: Vec::new(),
    };
    let outcome = compound.run(&preamble, &mut input).await;
    let Compound {
        mut output,
        charges,
        begun,
        ..
    } = compound;
    patch(
        &mut output,
        HEADER_BYTES,
        outcome.err().unwrap_or(Status::OK).0,
    );
    patch(&mut output, count_at, begun);
    if let Some(Some(result)) = compound.retry {
        output.splice(HEADER_BYTES.., result);
    }
    if let Some((session, request)) = compound.slot {
        let fits = output.len() - 4 <= session.channel.kept_reply as usize;
        let result = (fits || request.wants_kept).then(|| &output[HEADER_BYTES..]);
        session.finish(&request, compound.caller.uid, result);
    }
    rpc::seal(&mut output, 0);
    Reply {
        bytes: output,
        charges,
    }
}

impl Compound<'_> {
    async fn run(
        &mut self,
        preamble: &Preamble<'_>,
        input: &mut Decoder<'_>,
    ) -> Result<(), Status> {
        require(preamble.minor_version == 1, Status::MINOR_VERSION_MISMATCH)?;
        require(str::from_utf8(preamble.tag).is_ok(), Status::INVALID)?;
        while self.begun < self.ops {
            let code = input.u32()?;
            self.begun += 1;
            let start = self.output.u32(code::in_reply(code)).u32(0).len();
            let outcome = match self
                .check_position(code)
                .and_then(|()| Op::decode(code, input))
            {
                Ok(op) => self.perform(op).await,
                Err(status) => Err(status),
            };
            if let Err(status) = outcome.and_then(|()| self.check_room(0)) {
                // Of all the errors, only these have anything after them.
                if status != Status::DENIED {
                    self.output.truncate(start);
                }
                if code == code::SETATTR {
                    Bitmap::default().encode(&mut self.output);
                }
                patch(&mut self.output, start - 4, status.0);
                return Err(status);
            }
        }
        Ok(())
    }

    fn check_position(&self, code: u32) -> Result<(), Status> {
        use code::*;
        require(self.retry.is_none(), Status::RETRY_UNCACHED)?;
        match (code, self.begun == 1) {
            (SEQUENCE, is_first) => require(is_first, Status::SEQUENCE_POSITION),
            (BIND_CONN_TO_SESSION, _)
            | (EXCHANGE_ID | CREATE_SESSION | DESTROY_SESSION | DESTROY_CLIENTID, true) => {
                require(self.ops == 1, Status::NOT_ONLY_OP)
            }
            (_, true) => require(in_reply(code) == ILLEGAL, Status::OP_NOT_IN_SESSION),
            (_, false) => Ok(()),
        }
    }

    async fn perform(&mut self, op: Op<'_>) -> Result<(), Status> {
        match op {
            Op::Sequence(request) => self.sequence(request),
            Op::ExchangeId(request) => self.exchange_id(&request),
            Op::CreateSession(request) => self.create_session(&request),
            Op::BindConnection { session, is_fore } => self.bind_connection(&session, is_fore),
            Op::DestroySession(session) => self.destroy_session(&session),
            Op::DestroyClient(client) => self.service.state().destroy_client(client),
            Op::ReclaimComplete { is_for_one: true } => self.place().map(drop),
            Op::ReclaimComplete { .. } => {
                let outcome = self.service.state().complete_reclaim(self.client()?);
                self.service.close_unreclaimed();
                outcome
            }

            Op::PutHandle(bytes) => self.put(Handle::decode(bytes)?),
            Op::PutRoot => self.put(ROOT),
            Op::GetHandle => {
                let handle = self.place()?.handle;
                self.output.opaque(&handle.bytes());
                Ok(())
            }
            Op::Save => {
                self.saved = Some(self.place()?.clone());
                Ok(())
            }
            Op::Restore => {
                let saved = self.saved.clone().ok_or(Status::NO_FILE_HANDLE)?;
                self.current = Some(Place {
                    node: None,
                    ..saved
                });
                Ok(())
            }
            Op::Lookup(name) => self.find(name).await.map(|node| self.enter(node)),
            Op::LookupParent => self.parent().await.map(|node| self.enter(node)),
            Op::SecurityOf(name) => self.find(name).await.and_then(|_| self.security()),
            Op::Security { of_parent: true } => self.parent().await.and_then(|_| self.security()),
            Op::Security { .. } => self.security(),
            Op::Access(asked) => self.access(asked).await,
            Op::GetAttributes(wanted) => self.get_attributes(wanted).await,
            Op::Verify { values, wants_same } => {
                let is_same = values.are_those_of(&self.node().await?, self.service.lease)?;
                let refusal = if is_same {
                    Status::SAME
                } else {
                    Status::NOT_SAME
                };
                require(is_same == wants_same, refusal)
            }
            Op::List(request) => self.list(&request).await,
            Op::ReadLink => self.place().and(Err(Status::INVALID)),

            Op::MakeDirectory(name, values) => self.make_directory(name, &values).await,
            // What Linux's own file systems say when they have no such thing.
            Op::MakeOther => self.place()?.tree.writable().and(Err(Status::PERM)),
            Op::Remove(name) => self.remove(name).await,
            Op::Rename(from, to) => self.rename(from, to).await,
            Op::SetAttributes(state, values) => self.set_attributes(state, &values).await,

            Op::Open(request) => self.open(&request).await,
            Op::Downgrade {
                state,
                access,
                deny,
            } => self.downgrade(state, access, deny).await,
            Op::Close(state) => self.close(state).await,
            Op::Read(request) => self.read(&request).await,
            Op::Write(request) => self.write(&request).await,
            Op::Commit => self.commit().await,
            Op::Lock(request) => self.lock(request).await,
            Op::TestLock(range, owner) => self.test_lock(range, owner).await,
            Op::Unlock(state, range) => self.unlock(state, range),
            Op::FreeState(state) => self
                .service
                .state()
                .free(self.client()?, self.resolve(state)?),
            Op::TestStates(states) => self.test_states(states),
        }
    }

    /// How many more bytes the reply may take, and the error for going beyond that.
    fn room(&self) -> (isize, Status) {
        let (limit, refusal) = match &self.slot {
            Some((session, request)) => reply_limit(session, request),
            None => (MAX_RECORD, Status::REPLY_TOO_BIG),
        };
        (limit as isize + 4 - self.output.len() as isize, refusal)
    }

    fn check_room(&self, bytes: usize) -> Result<(), Status> {
        let (room, refusal) = self.room();
        require(room >= bytes as isize, refusal)
    }

    fn now(&self) -> u32 {
        self.service.seconds(Instant::now())
    }

    fn client(&self) -> Result<u64, Status> {
        let (session, _) = self.slot.as_ref().ok_or(Status::OP_NOT_IN_SESSION)?;
        Ok(session.client)
    }

    fn asker(&self) -> Result<Asker, Status> {
        Ok(Asker {
            client: self.client()?,
            file: self.place()?.handle.file(),
            now: self.now(),
        })
    }

    fn user(&self) -> Result<User, Status> {
        Ok(self.place()?.tree.user(&self.caller))
    }

    fn place(&self) -> Result<&Place, Status> {
        self.current.as_ref().ok_or(Status::NO_FILE_HANDLE)
    }

    /// Holds back a change that could pass a file which was closed while the node was down. The
    /// `refusal` is GRACE if the operation may return that, and otherwise DELAY.
    fn check_order(&self, refusal: Status) -> Result<(), Status> {
        let is_early = matches!(&self.place()?.tree, Tree::Share(it) if it.awaits_writers());
        require(!is_early, refusal)
    }

    fn put(&mut self, handle: Handle) -> Result<(), Status> {
        self.current = Some(Place {
            tree: self.service.exports.tree(&handle, self.peer)?,
            handle,
            node: None,
            state: None,
        });
        Ok(())
    }

    fn enter(&mut self, node: Node) {
        self.current = Some(Place {
            tree: node.tree.clone(),
            handle: node.handle,
            node: Some(node),
            state: None,
        });
    }

    async fn node(&mut self) -> Result<Node, Status> {
        let place = self.current.as_mut().ok_or(Status::NO_FILE_HANDLE)?;
        let node = match place.node.take() {
            Some(node) => node,
            None => self.service.exports.node(&place.tree, place.handle).await?,
        };
        Ok(place.node.insert(node).clone())
    }

    fn forget_attributes(&mut self) {
        self.current.iter_mut().for_each(|place| place.node = None);
    }

    /// The state ID that an argument stands for. The current one has any version (RFC 8881, 8.2.3).
    fn resolve(&self, id: StateId) -> Result<StateId, Status> {
        let mut found = self.resolve_exactly(id)?;
        if id == StateId::CURRENT && found != StateId::INVALID {
            found.version = 0;
        }
        Ok(found)
    }

    /// The same for CLOSE and OPEN_DOWNGRADE, which must not undo an OPEN that came between.
    fn resolve_exactly(&self, id: StateId) -> Result<StateId, Status> {
        match id == StateId::CURRENT {
            true => self.place()?.state.ok_or(Status::BAD_STATE_ID),
            false => Ok(id),
        }
    }

    /// Writes a state ID as a result, which makes it the current one.
    fn give(&mut self, id: StateId) {
        id.encode(&mut self.output);
        self.current
            .iter_mut()
            .for_each(|place| place.state = Some(id));
    }
}

fn reply_limit(session: &Session, request: &Sequence) -> (u32, Status) {
    let channel = &session.channel;
    match request.wants_kept && channel.kept_reply < channel.reply {
        true => (channel.kept_reply, Status::REPLY_TOO_BIG_TO_CACHE),
        false => (channel.reply, Status::REPLY_TOO_BIG),
    }
}
