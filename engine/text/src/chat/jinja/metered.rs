//! Writes a parsed template out again, with filters that charge for the work that MiniJinja does for free.
//!
//! A list may hold another many times over, so comparing, hashing or printing it can take far longer than making it.
//! Each value that meets such an operation first goes through [`USED`]. That also keeps the compiler from working on
//! constants, which it does without fuel.

use minijinja::machinery::ast::{BinOpKind, Call, CallArg, CompareOpKind, Expr, Macro, Stmt, UnaryOpKind};
use minijinja::{Error, Value};

use super::budget::{INDEXED, KEPT, MADE, SEARCHED, USED};
use super::invalid;

/// Filters that do not look inside the items of their input.
const SHALLOW: [&str; 9] = ["length", "count", "default", "d", "first", "last", "items", "list", "reverse"];

pub(super) fn metered(template: &Stmt) -> Result<String, Error> {
    let mut writer = Writer { source: String::new(), line: 1 };
    writer.statement(template)?;
    Ok(writer.source)
}

struct Writer {
    source: String,
    line: u16,
}

impl Writer {
    /// Writes a tag whose expression is on the line that it was on, for the sake of error messages.
    fn tag(&mut self, [open, close]: [&str; 2], line: u16, inside: &str) {
        self.source.extend([open, &"\n".repeat(line.saturating_sub(self.line).into()), inside, close]);
        self.line = self.line.max(line);
    }

    fn block(&mut self, line: u16, inside: &str, body: &[Stmt]) -> Result<(), Error> {
        self.tag(["{% ", " %}"], line, inside);
        body.iter().try_for_each(|statement| self.statement(statement))
    }

    fn enclosed(&mut self, line: u16, keyword: &str, head: &str, body: &[Stmt]) -> Result<(), Error> {
        self.block(line, &format!("{keyword} {head}"), body)?;
        self.block(0, &format!("end{keyword}"), &[])
    }

    fn statement(&mut self, statement: &Stmt) -> Result<(), Error> {
        match statement {
            Stmt::Template(template) => template.children.iter().try_for_each(|child| self.statement(child))?,
            Stmt::EmitRaw(text) => self.tag(["{{ ", " }}"], 0, &constant(&text.raw.into())),
            Stmt::EmitExpr(it) => self.tag(["{{ ", " }}"], it.span().start_line, &expression(&it.expr)),
            Stmt::IfCond(first) => {
                let (mut branch, mut keyword) = (first, "if");
                loop {
                    self.block(
                        branch.span().start_line,
                        &format!("{keyword} {}", atom(&branch.expr)),
                        &branch.true_body,
                    )?;
                    let [Stmt::IfCond(next)] = &branch.false_body[..] else { break };
                    (branch, keyword) = (next, "elif");
                }
                self.block(0, "else", &branch.false_body)?;
                self.block(0, "endif", &[])?;
            }
            Stmt::ForLoop(it) => {
                let filter = it.filter_expr.as_ref().map(|test| format!(" if {}", atom(test))).unwrap_or_default();
                let recursive = if it.recursive { " recursive" } else { "" };
                let head = format!("for {} in {}{filter}{recursive}", target(&it.target), atom(&it.iter));
                self.block(it.span().start_line, &head, &it.body)?;
                if !it.else_body.is_empty() {
                    self.block(0, "else", &it.else_body)?;
                }
                self.block(0, "endfor", &[])?;
            }
            Stmt::Set(it) if let Some((list, result, rest)) = queued(&it.expr) => {
                self.block(it.span().start_line, &format!("set {} = {result}", target(&it.target)), &[])?;
                self.block(0, &format!("set {list} = ({rest})|{MADE}|{KEPT}"), &[])?;
            }
            Stmt::Set(it) => {
                let name = target(&it.target);
                let value = if name.contains('.') { piped(&it.expr, KEPT) } else { expression(&it.expr) };
                self.block(it.span().start_line, &format!("set {name} = {value}"), &[])?;
            }
            Stmt::SetBlock(it) => {
                let filter = it.filter.as_ref().map(|filter| format!("|{}", expression(filter))).unwrap_or_default();
                self.enclosed(it.span().start_line, "set", &(target(&it.target) + &filter), &it.body)?;
            }
            Stmt::WithBlock(it) => {
                let pairs = it.assignments.iter().map(|(name, value)| format!("{} = {}", target(name), atom(value)));
                self.enclosed(it.span().start_line, "with", &joined(pairs), &it.body)?;
            }
            Stmt::FilterBlock(it) => {
                self.enclosed(it.span().start_line, "filter", &expression(&it.filter), &it.body)?
            }
            Stmt::AutoEscape(it) => self.enclosed(it.span().start_line, "autoescape", &atom(&it.enabled), &it.body)?,
            Stmt::Block(it) => self.enclosed(it.span().start_line, "block", it.name, &it.body)?,
            Stmt::Macro(it) => {
                self.enclosed(it.span().start_line, "macro", &format!("{}{}", it.name, parameters(it)), &it.body)?
            }
            Stmt::CallBlock(it) => {
                let head = format!("{} {}", parameters(&it.macro_decl), call(&it.call));
                self.enclosed(it.span().start_line, "call", &head, &it.macro_decl.body)?;
            }
            Stmt::Do(it) => self.block(it.span().start_line, &format!("do {}", call(&it.call)), &[])?,
            Stmt::Continue(_) => self.block(0, "continue", &[])?,
            Stmt::Break(_) => self.block(0, "break", &[])?,
            Stmt::Import(_) | Stmt::FromImport(_) | Stmt::Extends(_) | Stmt::Include(_) => {
                return Err(invalid("it refers to another template, and there is none"));
            }
        }
        Ok(())
    }
}

/// Kimi's templates keep a queue in a namespace, with `append` and `pop(0)`, but MiniJinja's lists never change. For such a
/// call, this gives the list, the call's result, and the list to put in its place.
fn queued(expr: &Expr) -> Option<(String, String, String)> {
    let Expr::Call(call) = expr else { return None };
    let (Expr::GetAttr(method), [CallArg::Pos(argument)]) = (&call.expr, &call.args[..]) else { return None };
    let Expr::GetAttr(field) = &method.expr else { return None };
    let list = matches!(field.expr, Expr::Var(_)).then(|| expression(&method.expr))?;
    let (result, rest) = match (method.name, used(argument).as_str()) {
        ("append", item) => ("none".into(), format!("{list} + [{item}]")),
        ("pop", "0") => (format!("{list}|first"), format!("({list}|{INDEXED})[1:]")),
        _ => return None,
    };
    Some((list, result, rest))
}

fn expression(expr: &Expr) -> String {
    let optional = |part: &Option<Expr>| part.as_ref().map(atom).unwrap_or_default();
    match expr {
        Expr::Var(it) => it.id.into(),
        Expr::Const(it) => constant(&it.value),
        Expr::GetAttr(it) => format!("{}.{}", atom(&it.expr), it.name),
        Expr::GetItem(it) => match &it.subscript_expr {
            Expr::Const(key) if key.value.as_str().is_some() => format!("{}[{}]", atom(&it.expr), constant(&key.value)),
            key => format!("({})[{}]", piped(&it.expr, INDEXED), used(key)),
        },
        Expr::Slice(it) => {
            let (start, stop, step) = (optional(&it.start), optional(&it.stop), optional(&it.step));
            format!("({})[{start}:{stop}:{step}]|{MADE}", piped(&it.expr, INDEXED))
        }
        Expr::UnaryOp(it) => match it.op {
            UnaryOpKind::Not => format!("not {}", atom(&it.expr)),
            UnaryOpKind::Neg => format!("-{}", atom(&it.expr)),
        },
        Expr::BinOp(it) if matches!(it.op, BinOpKind::Add | BinOpKind::Mul) => format!("({})|{MADE}", operation(expr)),
        Expr::BinOp(_) => operation(expr),
        Expr::Compare(it) => it
            .ops
            .iter()
            .fold(used(&it.expr), |left, next| format!("{left} {} {}", comparison(next.op), used(&next.expr))),
        Expr::IfExpr(it) => {
            let otherwise =
                it.false_expr.as_ref().map(|other| format!(" else {}", expression(other))).unwrap_or_default();
            format!("{} if {}{otherwise}", atom(&it.true_expr), atom(&it.test_expr))
        }
        Expr::Filter(it) => {
            let filter = format!("{}({})|{MADE}", it.name, arguments(&it.args));
            match &it.expr {
                None => filter,
                Some(input) if SHALLOW.contains(&it.name) => piped(input, &filter),
                Some(input) => format!("{}|{filter}", used(input)),
            }
        }
        Expr::Test(it) if it.args.is_empty() && !["lower", "upper"].contains(&it.name) => {
            format!("{} is {}", atom(&it.expr), it.name)
        }
        Expr::Test(it) => format!("({}) is {}({})", used(&it.expr), it.name, arguments(&it.args)),
        Expr::Call(it) => call(it),
        Expr::List(it) => format!("[{}]", joined(it.items.iter().map(used))),
        Expr::Tuple(it) => format!("({})", String::from_iter(it.items.iter().map(|item| used(item) + ","))),
        Expr::Map(it) => {
            let pairs = it.keys.iter().zip(&it.values).map(|(key, value)| format!("{}: {}", used(key), used(value)));
            format!("{{{} }}", joined(pairs))
        }
    }
}

/// A chain of one operator stays flat, since the parser limits how deep brackets go.
fn operation(expr: &Expr) -> String {
    let Expr::BinOp(it) = expr else { return atom(expr) };
    let (sign, operand): (_, fn(&Expr) -> String) = match it.op {
        BinOpKind::ScAnd => ("and", atom),
        BinOpKind::ScOr => ("or", atom),
        BinOpKind::Add => ("+", atom),
        BinOpKind::Sub => ("-", atom),
        BinOpKind::Div => ("/", atom),
        BinOpKind::FloorDiv => ("//", atom),
        BinOpKind::Pow => ("**", atom),
        BinOpKind::Mul => ("*", atom),
        BinOpKind::Rem => ("%", used),
        BinOpKind::Concat => ("~", used),
        BinOpKind::Eq => ("==", used),
        BinOpKind::Ne => ("!=", used),
        BinOpKind::Lt => ("<", used),
        BinOpKind::Lte => ("<=", used),
        BinOpKind::Gt => (">", used),
        BinOpKind::Gte => (">=", used),
        BinOpKind::In => ("in", used),
    };
    let chained = matches!(&it.left, Expr::BinOp(left) if left.op as u8 == it.op as u8)
        && ["and", "or", "+", "-", "~"].contains(&sign);
    // A key is found in a map without a look at the values.
    let right = if matches!(it.op, BinOpKind::In) { piped(&it.right, SEARCHED) } else { operand(&it.right) };
    format!("{} {sign} {right}", if chained { operation(&it.left) } else { operand(&it.left) })
}

fn comparison(operator: CompareOpKind) -> &'static str {
    match operator {
        CompareOpKind::Eq => "==",
        CompareOpKind::Ne => "!=",
        CompareOpKind::Lt => "<",
        CompareOpKind::Lte => "<=",
        CompareOpKind::Gt => ">",
        CompareOpKind::Gte => ">=",
        CompareOpKind::In => "in",
        CompareOpKind::NotIn => "not in",
    }
}

fn atom(expr: &Expr) -> String {
    match expr {
        Expr::Var(_) | Expr::Const(_) | Expr::GetAttr(_) | Expr::GetItem(_) | Expr::Call(_) | Expr::List(_) => {
            expression(expr)
        }
        _ => format!("({})", expression(expr)),
    }
}

fn piped(expr: &Expr, filter: &str) -> String {
    format!("{}|{filter}", if matches!(expr, Expr::Filter(_)) { expression(expr) } else { atom(expr) })
}

fn used(expr: &Expr) -> String {
    match expr {
        Expr::Const(it) if it.value.len().is_none_or(|length| length < 64) => expression(expr),
        _ => piped(expr, USED),
    }
}

fn call(call: &Call) -> String {
    format!("{}({})", atom(&call.expr), arguments(&call.args))
}

fn arguments(arguments: &[CallArg]) -> String {
    joined(arguments.iter().map(|argument| match argument {
        CallArg::Pos(value) => used(value),
        CallArg::Kwarg(name, value) => format!("{name}={}", used(value)),
        CallArg::PosSplat(value) => format!("*{}", used(value)),
        CallArg::KwargSplat(value) => format!("**{}", used(value)),
    }))
}

fn parameters(definition: &Macro) -> String {
    let required = definition.args.len() - definition.defaults.len();
    let each = definition.args.iter().enumerate().map(|(at, name)| match at.checked_sub(required) {
        Some(at) => format!("{}={}", target(name), atom(&definition.defaults[at])),
        None => target(name),
    });
    format!("({})", joined(each))
}

/// What is assigned to.
fn target(expr: &Expr) -> String {
    let names = |items: &[Expr]| format!("({})", String::from_iter(items.iter().map(|item| target(item) + ",")));
    match expr {
        Expr::List(it) => names(&it.items),
        Expr::Tuple(it) => names(&it.items),
        _ => expression(expr),
    }
}

fn constant(value: &Value) -> String {
    match value.as_str() {
        Some(text) => serde_json::Value::from(text).to_string(),
        None if value.is_number() && !value.is_integer() => {
            format!("{:e}", f64::try_from(value.clone()).unwrap_or_default())
        }
        None => value.to_string(),
    }
}

fn joined(parts: impl Iterator<Item = String>) -> String {
    Vec::from_iter(parts).join(", ")
}
