//! In-band authentication of one queue, from the host's side.

use super::{Data, Error, Queue};
use crate::auth::{self, Keys, Names};
use crate::nvme::auth::{BUFFER_LEN, Message, Reason};
use crate::nvme::fabrics::Fabrics;

const HUNG_UP: &str = "the target closed the connection during authentication; check the key";

struct Transaction<'a> {
    queue: &'a mut Queue,
    id: u16,
}

/// Runs one transaction in slot 0. A queue that has had one may have another.
pub fn authenticate(queue: &mut Queue, names: &Names, keys: &Keys) -> Result<(), Error> {
    let id = fastrand::u16(..);
    let mut transaction = Transaction { queue, id };
    let Message::Challenge(challenge) = transaction.ask(&auth::offer())? else {
        return Err(transaction.give_up(Reason::SEQUENCE));
    };
    let answer = auth::answer((id, names), &challenge, keys);
    let (reply, expectation) = answer.map_err(|reason| transaction.give_up(reason))?;
    let Message::Success1 { proof, .. } = transaction.ask(&Message::Reply(reply))? else {
        return Err(transaction.give_up(Reason::SEQUENCE));
    };
    if !expectation.is_met_by(proof.as_deref()) {
        transaction.give_up(Reason::FAILED);
        return Err(Error::Impostor);
    }
    match keys.node {
        Some(_) => transaction.tell(&Message::Success2),
        None => Ok(()),
    }
}

impl Transaction<'_> {
    fn tell(&mut self, message: &Message) -> Result<(), Error> {
        let bytes = message.encode(self.id);
        let command = Fabrics::AuthSend(bytes.len() as u32).command();
        let name = "Authentication Send";
        self.queue.run(name, command, Data::Out(&bytes)).map(drop)
    }

    fn ask(&mut self, message: &Message) -> Result<Message, Error> {
        self.tell(message)?;
        let command = Fabrics::AuthReceive(BUFFER_LEN as u32).command();
        let name = "Authentication Receive";
        match self.queue.run(name, command, Data::In(BUFFER_LEN)) {
            // Linux's target may hang up before its verdict has left.
            Err(Error::Closed) => return Err(Error::Unsupported(HUNG_UP.into())),
            outcome => outcome?,
        };
        let bytes = &self.queue.buffer(0)[..BUFFER_LEN];
        match (Message::parse(bytes), Message::transaction(bytes)) {
            (Ok(Message::Failure1(reason)), _) => Err(Error::KeyRefused(reason)),
            (Ok(message), id) if id == self.id => Ok(message),
            (parsed, _) => Err(self.give_up(parsed.err().unwrap_or(Reason::PAYLOAD))),
        }
    }

    fn give_up(&mut self, reason: Reason) -> Error {
        // It is a courtesy, and the connection ends either way.
        let _ = self.tell(&Message::Failure2(reason));
        Error::Unsupported(format!("cannot authenticate with the target: {reason}"))
    }
}
