// The list of the server's tasks, a page at a time. The server sends their questions, and never their answers.

import { byId, element } from "./dom.js";
import { showProblem, showStatus, start } from "./episodes.js";
import { callRoute } from "./server.js";

const PAGE_SIZE = 10;
const NO_TASKS = 501;

let routes;
let chosen = null; // {split, task_id}
let shown = { split: null, first: 0, total: 0, tasks: [] };
let requests = 0;

/** Shows the page that was shown before, or else the first. Resolves to whether the server has tasks. */
export async function loadTasks(environment) {
  routes = encodeURIComponent(environment);
  const splits = await callRoute(`${routes}/splits`).catch((error) => {
    if (error.status === NO_TASKS) return [];
    throw error;
  });
  if (splits.length === 0) return false;
  byId("split").replaceChildren(...splits.map(({ name }) => new Option(name, name)));
  const hasSameSplit = splits.some(({ name }) => name === shown.split);
  if (hasSameSplit) byId("split").value = shown.split;
  byId("split").onchange = () => showPage(0);
  byId("previous").onclick = () => showPage(shown.first - PAGE_SIZE);
  byId("next").onclick = () => shown.first + PAGE_SIZE < shown.total && showPage(shown.first + PAGE_SIZE);
  byId("first").onchange = () => showPage(Math.trunc(byId("first").valueAsNumber) || 0);
  byId("open-task").onclick = openById;
  onEnter("first", byId("first").onchange);
  onEnter("task-id", openById);
  await showPage(hasSameSplit ? shown.first : 0);
  return true;
}

export const chosenTask = () => chosen;

export function chooseTask(task) {
  chosen = task;
  for (const button of byId("task-list").querySelectorAll("button")) {
    button.ariaCurrent = chosen?.split === shown.split && chosen?.task_id === button.value;
  }
  byId("chosen-task").textContent = chosen ? `Chosen: ${chosen.task_id}` : "Pick a task to start it.";
  showStatus();
}

/** A task counts as chosen only if its episode starts. */
async function play(task) {
  const before = chosen;
  chooseTask(task);
  if (!(await start())) chooseTask(before);
}

function openById() {
  const id = byId("task-id").value.trim();
  if (id) play({ split: shown.split, task_id: id });
}

async function showPage(index) {
  const split = byId("split").value;
  const request = ++requests;
  try {
    const { num_tasks: total } = await callRoute(`${routes}/num_tasks`, { split });
    const first = Math.max(0, Math.min(index, total - 1));
    const { tasks } = await callRoute(`${routes}/task_range`, { split, start: first, stop: first + PAGE_SIZE });
    if (request !== requests) return;
    const page = { split, first, total, tasks };
    byId("first").value = first;
    if (JSON.stringify(page) === JSON.stringify(shown)) return; // The list keeps its scroll and its focus.
    shown = page;
  } catch (error) {
    byId("split").value = shown.split;
    return showProblem(error);
  }
  byId("task-list").replaceChildren(...shown.tasks.map(taskItem));
  byId("task-list").scrollTop = 0;
  byId("task-count").textContent = `of ${shown.total.toLocaleString("en")}`;
  byId("previous").ariaDisabled = shown.first === 0;
  byId("next").ariaDisabled = shown.first + PAGE_SIZE >= shown.total;
  chooseTask(chosen);
}

function taskItem({ task_id: id, task_prompt: prompt }, offset) {
  const button = element("button", element("span.note", `${shown.first + offset} · ${id}`), element("span", prompt));
  const onclick = () => play({ split: shown.split, task_id: id });
  return element("li", Object.assign(button, { type: "button", value: id, onclick }));
}

/** Enter in these boxes must not submit the form, which would restart the episode. */
function onEnter(id, action) {
  byId(id).onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    action();
  };
}
