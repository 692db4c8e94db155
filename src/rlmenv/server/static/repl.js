// The REPL's page.

import { byId, element } from "./dom.js";
import { remember, restore, wireEditor } from "./editor.js";
import { onSubmit, step, wireEpisodes } from "./episodes.js";
import { showStart, showStep } from "./results.js";
import { hasOwnInput, offerTasks, resetArguments, restoreSettings, settings, wireSetup } from "./setup.js";

function run() {
  const code = byId("code").value;
  if (!code.trim()) return;
  const begin = () => {
    remember(code);
    return element("pre.code.source", code);
  };
  step({ code }, { begin, show: showStep, onError: () => restore(code) });
}

wireSetup();
wireEditor();
onSubmit("editor", run);
wireEpisodes({
  load: offerTasks,
  settings,
  restore: restoreSettings,
  resetArguments,
  showStart,
  hasDraft: () => hasOwnInput() || Boolean(byId("code").value.trim()),
});
