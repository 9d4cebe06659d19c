// Keeps our pages fresh, and ties Flower's rows to them. Users' text only ever goes into textContent.
"use strict";

(() => {
    const REFRESH_MS = 10000;
    const logEnds = new Map();

    // fetch() refuses an address that has a login in it, as that of the page may.
    const get = path => fetch(location.origin + path);

    async function fillLogEnds() {
        for (const box of document.querySelectorAll("pre[data-from]")) {
            const path = box.dataset.from;
            if (!logEnds.has(path)) {
                const reply = await get(path).catch(() => null);
                if (reply?.ok) logEnds.set(path, await reply.text());
            }
            box.textContent = logEnds.get(path) ?? "The log cannot be read at present.";
        }
    }

    function isInUse(page) {
        const typedIn = [...page.querySelectorAll("input")].some(box => box.value !== box.defaultValue);
        const focused = page.contains(document.activeElement) && document.activeElement.matches("input");
        return typedIn || focused || page.querySelector("details[open]") || !getSelection().isCollapsed;
    }

    async function refresh() {
        const page = document.querySelector(".crab[data-live]");
        if (!page) return;
        const began = Date.now();
        if (!document.hidden && !isInUse(page)) {
            const text = await get(location.pathname + location.search).then(reply => reply.text(), () => "");
            const fresh = new DOMParser().parseFromString(text, "text/html").querySelector(".crab");
            page.classList.toggle("stale", !fresh);
            if (fresh && !isInUse(page)) {
                const boxes = within => [...within.querySelectorAll(".scrolls, pre, .long")];
                const offsets = boxes(page).map(box => box.scrollTop);
                page.replaceWith(fresh);
                fillLogEnds();
                boxes(fresh).forEach((box, n) => { box.scrollTop = offsets[n] ?? 0; });
            }
        }
        // A page that costs the server much, such as a huge task's, is asked for less often.
        setTimeout(refresh, Math.min(REFRESH_MS + 20 * (Date.now() - began), 6 * REFRESH_MS));
    }

    function tieRowsToTasks(table) {
        const column = [...table.find("thead th")].findIndex(head => head.dataset.column === "args");
        const pages = document.getElementById("crab-tab").pathname;
        table.on("draw.dt", () => {
            for (const cell of table.find(`tbody td:nth-child(${column + 1})`)) {
                const name = cell.textContent;
                if (/^[\w:-]+$/.test(name)) {
                    const anchor = document.createElement("a");
                    Object.assign(anchor, {href: `${pages}/task/${encodeURIComponent(name)}`, textContent: name});
                    cell.replaceChildren(anchor);
                }
            }
        });
        const task = new URLSearchParams(location.search).get("task");
        if (task) table.on("init.dt", () => table.DataTable().search(`"${task}"`).draw());
    }

    if (document.getElementById("tasks-table")) tieRowsToTasks($("#tasks-table"));
    fillLogEnds();
    setTimeout(refresh, REFRESH_MS);
})();
