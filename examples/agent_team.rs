//! A team of ractor actors with the runtime under the same supervisor. Replies and events reach them
//! as messages, so no actor waits for the model.
//!
//! `cargo run --release --example agent_team [MODEL]`

use actorlm::ractor::{Actor, ActorProcessingErr, ActorRef};
use actorlm::{Delivery, Event, ReplyMessage, Runtime, Sampling, Session, SessionOptions};

const ROLES: [(&str, &str); 3] = [
    ("planner", "You plan trips. Answer in one sentence."),
    (
        "critic",
        "You find the weak point of a plan. Answer in one sentence.",
    ),
    ("cook", "You suggest local food. Answer in one sentence."),
];

struct Agent;

enum AgentMessage {
    Ask(String),
    Heard(Delivery<ReplyMessage>),
}

impl Actor for Agent {
    type Msg = AgentMessage;
    type State = (Session, ActorRef<LeadMessage>);
    type Arguments = Self::State;

    async fn pre_start(
        &self,
        _: ActorRef<AgentMessage>,
        state: Self::State,
    ) -> Result<Self::State, ActorProcessingErr> {
        Ok(state)
    }

    async fn handle(
        &self,
        myself: ActorRef<AgentMessage>,
        message: AgentMessage,
        (session, lead): &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            AgentMessage::Ask(question) => {
                let reply = session
                    .chat(question, Sampling::greedy().max_tokens(40))
                    .await?;
                reply.forward(myself, AgentMessage::Heard);
            }
            AgentMessage::Heard(delivery) => {
                if let ReplyMessage::Ended(answer) = delivery.into_inner() {
                    let role = session.label().unwrap_or_default().to_owned();
                    lead.cast(LeadMessage::Answered(role, answer?.text))?;
                }
            }
        }
        Ok(())
    }
}

/// With ractor's default supervision, it stops if an agent or the runtime does.
struct Lead;

enum LeadMessage {
    Answered(String, String),
    Happened(Delivery<Event>),
}

struct Team {
    /// The planner comes first.
    agents: Vec<ActorRef<AgentMessage>>,
    answers: usize,
}

impl Actor for Lead {
    type Msg = LeadMessage;
    type State = Team;
    type Arguments = String;

    async fn pre_start(
        &self,
        myself: ActorRef<LeadMessage>,
        model: String,
    ) -> Result<Team, ActorProcessingErr> {
        let runtime = Runtime::builder(model)
            .supervised_by(myself.clone())
            .start()
            .await?;
        runtime
            .admin()
            .forward_events(myself.clone(), LeadMessage::Happened)
            .await?;
        let mut agents = Vec::new();
        for (role, prompt) in ROLES {
            let session = runtime
                .spawn_with(SessionOptions::default().label(role).system(prompt))
                .await?;
            agents.push(
                Actor::spawn_linked(None, Agent, (session, myself.clone()), myself.get_cell())
                    .await?
                    .0,
            );
        }
        agents[0].cast(AgentMessage::Ask("Plan a day in Oslo.".into()))?;
        Ok(Team { agents, answers: 0 })
    }

    async fn handle(
        &self,
        myself: ActorRef<LeadMessage>,
        message: LeadMessage,
        team: &mut Team,
    ) -> Result<(), ActorProcessingErr> {
        match message {
            LeadMessage::Happened(event) => eprintln!("{:?}", *event),
            LeadMessage::Answered(role, answer) => {
                println!("{role}: {answer:?}");
                team.answers += 1;
                if team.answers == 1 {
                    for agent in &team.agents[1..] {
                        agent.cast(AgentMessage::Ask(format!("The plan: {answer}")))?;
                    }
                } else if team.answers == team.agents.len() {
                    myself.stop(None);
                }
            }
        }
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = std::env::args()
        .nth(1)
        .unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let (_lead, ended) = Actor::spawn(None, Lead, model).await?;
    Ok(ended.await?)
}
