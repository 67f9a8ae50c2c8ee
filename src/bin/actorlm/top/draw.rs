//! Lays out `actorlm top`. It is designed for 80×24, and gives any more room to the graph, the labels and the rows.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{
    Block, Borders, LineGauge, Paragraph, RenderDirection, Row, Sparkline, Table, TableState,
};

use super::view::{Pane, View};
use crate::admin::tenant_state;

/// Each column's title and width. One without a width holds text and grows with the terminal; the others hold figures.
type Columns = [(&'static str, Option<u16>)];

const TENANT_COLUMNS: &Columns = &[
    ("TENANT", None),
    ("STATE", Some(8)),
    ("WEIGHT", Some(6)),
    ("SESS", Some(5)),
    ("RUN", Some(4)),
    ("WAIT", Some(5)),
    ("TOK/S", Some(6)),
    ("KV", Some(7)),
    ("STORED", Some(7)),
    ("REFUSED", Some(8)),
];
const SESSION_COLUMNS: &Columns = &[
    ("ID", Some(7)),
    ("TENANT", None),
    ("STATE", Some(10)),
    ("TOK/S", Some(6)),
    ("TOKENS", Some(7)),
    ("KV", Some(7)),
    ("IDLE", Some(5)),
    ("LABEL", None),
];

/// A tenant's name has at least this many columns.
const MIN_NAME_WIDTH: u16 = 8;

/// A figure in at most four characters, and a prefix for its unit.
fn scaled(mut value: f64, base: f64, prefixes: [&str; 5]) -> String {
    let mut prefix = 0;
    while value >= 999.5 && prefix + 1 < prefixes.len() {
        value /= base;
        prefix += 1;
    }
    let digits = usize::from(prefix > 0 && value < 99.95);
    format!("{value:.digits$}{}", prefixes[prefix])
}

fn count(value: f64) -> String {
    scaled(value, 1000.0, ["", "k", "M", "G", "T"])
}

fn bytes(value: u64) -> String {
    scaled(value as f64, 1024.0, ["B", "KiB", "MiB", "GiB", "TiB"])
}

fn duration(seconds: f64) -> String {
    match seconds as u64 {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// Clients choose labels, so none may hold anything that a terminal obeys.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

fn state_colour(state: &str) -> Color {
    match state {
        "running" => Color::Green,
        "waiting" | "stalled" | "throttled" | "limited" => Color::Yellow,
        "paused" | "draining" | "restarting" => Color::Red,
        _ => Color::Reset,
    }
}

pub fn draw(frame: &mut Frame<'_>, view: &View) {
    let height = frame.area().height;
    let tenant_rows = (view.tenants.len() as u16).clamp(1, (height / 5).max(1));
    let [title, summary, tenants, sessions, footer] = Layout::vertical([
        Constraint::Length(1),
        Constraint::Length(if height > 32 { 6 } else { 4 }),
        Constraint::Length(2 + tenant_rows),
        Constraint::Fill(1),
        Constraint::Length(1),
    ])
    .areas(frame.area());
    frame.render_widget(title_line(view), title);
    draw_summary(frame, summary, view);
    draw_tenants(frame, tenants, view);
    draw_sessions(frame, sessions, view);
    frame.render_widget(footer_line(view), footer);
}

fn title_line(view: &View) -> Line<'_> {
    let stats = &view.stats;
    let health = match (&view.failure, &stats.failure) {
        (Some(_), _) => " UNREACHABLE ".on_red(),
        (_, Some(_)) => " DEVICE FAILED ".on_red(),
        _ if stats.draining => " DRAINING ".black().on_yellow(),
        _ if stats.paused => " PAUSED ".black().on_yellow(),
        _ => " SERVING ".black().on_green(),
    };
    Line::from(vec![
        health,
        " actorlm ".bold(),
        format!(
            "{}  {}, {}",
            view.address,
            printable(&stats.device),
            printable(&stats.dispatch)
        )
        .into(),
    ])
}

fn draw_summary(frame: &mut Frame<'_>, area: Rect, view: &View) {
    let stats = &view.stats;
    let [figures, graph] = Layout::horizontal([Constraint::Length(54), Constraint::Fill(1)])
        .spacing(2)
        .areas(area);
    let [text, device, host] = Layout::vertical([
        Constraint::Length(2),
        Constraint::Length(1),
        Constraint::Length(1),
    ])
    .areas(figures);
    let lines = vec![
        Line::from(vec![
            "Tokens/s ".bold(),
            format!(
                "{} generated, {} computed, in {} steps",
                count(view.rates.generated),
                count(view.rates.computed),
                count(view.rates.steps)
            )
            .into(),
        ]),
        Line::from(vec![
            "Sessions ".bold(),
            format!(
                "{}: {} running, {} waiting, {} parked",
                stats.sessions, stats.running, stats.waiting, stats.parked
            )
            .into(),
        ]),
    ];
    frame.render_widget(Paragraph::new(lines), text);
    for (name, used, budget, area) in [
        ("KV", stats.kv_bytes, stats.kv_budget_bytes, device),
        ("Host KV", stats.host_bytes, stats.host_budget_bytes, host),
    ] {
        let label = Line::from(vec![
            format!("{name:9}").bold(),
            format!("{:19}", format!("{} of {}", bytes(used), bytes(budget))).into(),
        ]);
        let ratio = (used as f64 / budget.max(1) as f64).min(1.0);
        frame.render_widget(
            LineGauge::default()
                .label(label)
                .ratio(ratio)
                .filled_symbol("█")
                .unfilled_symbol("░")
                .filled_style(Color::Cyan)
                .unfilled_style(Color::DarkGray),
            area,
        );
    }
    let shown = || view.history.iter().take(graph.width.into()).copied();
    let peak = format!(
        "generated, peak {}",
        count(shown().max().unwrap_or(0) as f64)
    );
    let sparkline = Sparkline::default()
        .data(shown())
        .direction(RenderDirection::RightToLeft)
        .style(Color::Cyan);
    frame.render_widget(
        sparkline.block(Block::new().title(Line::from(peak).right_aligned())),
        graph,
    );
}

/// One of the two tables.
struct Listing<'a> {
    title: String,
    columns: &'a Columns,
    sorted_by: &'a str,
    /// Each row's cells, and its state, which colours it.
    rows: Vec<(Vec<String>, &'a str)>,
    selected: Option<usize>,
    has_focus: bool,
}

impl Listing<'_> {
    fn draw(self, frame: &mut Frame<'_>, area: Rect) {
        let align = |cells: Vec<String>| {
            let aligned =
                cells
                    .into_iter()
                    .zip(self.columns)
                    .map(|(cell, (_, width))| match width {
                        Some(_) => Line::from(cell).right_aligned(),
                        None => Line::from(cell),
                    });
            Row::new(aligned)
        };
        let titles = self.columns.iter().map(|(title, _)| {
            format!("{}{title}", if *title == self.sorted_by { "▾" } else { "" })
        });
        let rows = self
            .rows
            .into_iter()
            .map(|(cells, state)| align(cells).fg(state_colour(state)));
        let name_width = (area.width / 6).max(MIN_NAME_WIDTH);
        let widths = self.columns.iter().map(|(title, width)| match width {
            Some(width) => Constraint::Length(*width),
            None if *title == "LABEL" => Constraint::Fill(1),
            None => Constraint::Length(name_width),
        });
        let (frame_colour, selection) = match self.has_focus {
            true => (Color::Cyan, Style::new().reversed()),
            false => (Color::DarkGray, Style::new().underlined()),
        };
        let block = Block::new()
            .borders(Borders::TOP)
            .border_style(frame_colour)
            .title(self.title.bold());
        let table = Table::new(rows, widths)
            .header(align(titles.collect()).bold())
            .block(block)
            .row_highlight_style(selection);
        frame.render_stateful_widget(
            table,
            area,
            &mut TableState::new().with_selected(self.selected),
        );
    }
}

fn draw_tenants(frame: &mut Frame<'_>, area: Rect, view: &View) {
    let rows = view.tenants.iter().map(|tenant| {
        let state = tenant_state(tenant);
        let cells = vec![
            printable(&tenant.name),
            state.into(),
            tenant.policy.unwrap_or_default().weight.to_string(),
            count(tenant.sessions as f64),
            count(tenant.running as f64),
            count(tenant.waiting as f64),
            count(view.tenant_rates.get(&tenant.name).copied().unwrap_or(0.0)),
            bytes(tenant.kv_bytes),
            bytes(tenant.stored_bytes),
            count(tenant.refusals as f64),
        ];
        (cells, state)
    });
    let has_hidden_rows = view.tenants.len() + 2 > area.height.into();
    let more = if has_hidden_rows {
        " (Tab and ↓ show the rest)"
    } else {
        ""
    };
    let listing = Listing {
        title: format!("Tenants: {}{more} ", view.tenants.len()),
        columns: TENANT_COLUMNS,
        sorted_by: view.tenant_order(),
        rows: rows.collect(),
        selected: view.tenant_row(),
        has_focus: view.pane == Pane::Tenants,
    };
    listing.draw(frame, area);
}

fn draw_sessions(frame: &mut Frame<'_>, area: Rect, view: &View) {
    let rows = view.sessions.iter().map(|(tenant, session)| {
        let cells = vec![
            session.id.to_string(),
            printable(tenant),
            printable(&session.state),
            count(session.tokens_per_second),
            session.history_tokens.to_string(),
            bytes(session.kv_bytes),
            duration(session.idle_seconds),
            printable(session.label.as_deref().unwrap_or("-")),
        ];
        (cells, session.state.as_str())
    });
    let title = match &view.only_tenant {
        Some(tenant) => format!(
            "Sessions of {}: {} (Esc shows all) ",
            printable(tenant),
            view.sessions.len()
        ),
        None if (view.sessions.len() as u64) < view.stats.sessions => format!(
            "Sessions: first {} of {} ",
            view.sessions.len(),
            view.stats.sessions
        ),
        None => format!("Sessions: {} ", view.sessions.len()),
    };
    let listing = Listing {
        title,
        columns: SESSION_COLUMNS,
        sorted_by: view.session_order().0,
        rows: rows.collect(),
        selected: view.session_row(),
        has_focus: view.pane == Pane::Sessions,
    };
    listing.draw(frame, area);
}

fn footer_line(view: &View) -> Line<'_> {
    if let Some(action) = &view.proposed {
        return format!("{action}? y confirms, any other key does not")
            .black()
            .on_yellow()
            .into();
    } else if let Some(text) = view.failure.as_ref().or(view.notice.as_ref()) {
        return printable(text).yellow().into();
    }
    let own = match view.pane {
        Pane::Sessions => [("c", "cancel"), ("x", "close"), ("Tab", "tenants")],
        Pane::Tenants => [("d", "drain"), ("⏎", "filter"), ("Tab", "sessions")],
    };
    let keys = [
        ("↑↓", "select"),
        ("s", "sort"),
        ("p", "pause"),
        ("r", "resume"),
    ]
    .into_iter()
    .chain(own)
    .chain([("q", "quit")]);
    keys.flat_map(|(key, meaning)| [key.bold().cyan(), Span::raw(format!(" {meaning}  "))])
        .collect()
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::super::view::tests::reading;
    use super::*;

    fn screen(width: u16, height: u16) -> String {
        let mut view = View::default();
        let start = Instant::now();
        view.show(reading(start, 0, &[]));
        view.show(reading(start + Duration::from_secs(2), 24_680, &[41]));
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| draw(frame, &view)).unwrap();
        terminal.backend().to_string()
    }

    #[test]
    fn all_of_it_fits_80_by_24_and_a_label_cannot_steer_the_terminal() {
        let shown = screen(80, 24);
        for words in [
            "12.3k generated",
            "REFUSED",
            "41 acme",
            "http:a [2J",
            "q quit",
        ] {
            assert!(shown.contains(words), "{shown}");
        }
        assert!(!shown.contains('\u{1b}') && !screen(3, 2).is_empty());
    }
}
