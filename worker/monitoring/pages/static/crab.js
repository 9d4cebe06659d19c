// Keeps our pages fresh, lets a button act once, and ties Flower's rows to our pages.
// Users' text only ever goes into textContent.
"use strict";

(() => {
    const REFRESH_S = 10, LONGEST_S = 60;
    const PAUSED = "Refreshing is paused while text is selected.";
    const page = document.querySelector(".crab");
    const all = (selector, within = document) => [...within.querySelectorAll(selector)];

    // fetch() refuses an address that has a login in it, as that of the page may.
    const get = path => fetch(location.origin + path, {signal: AbortSignal.timeout(LONGEST_S * 1000)});

    // The notice lies over the page, so that it moves nothing.
    const notice = document.body.appendChild(Object.assign(document.createElement("p"), {id: "notice", role: "status"}));
    function tell(text, isStale = false) {
        if (notice.textContent !== text) notice.textContent = text;
        document.body.classList.toggle("stale", isStale);
    }

    const hasSelection = within => !getSelection().isCollapsed && getSelection().containsNode(within, true);

    // On a phone each row is a card, and each cell needs its column's heading.
    function labelCells(table) {
        const heads = all("thead th", table).map(head => head.textContent);
        for (const cell of all("tbody td", table)) {
            cell.dataset.label = heads[cell.cellIndex] ?? "";
            if (!cell.textContent.trim() && !cell.querySelector(".bar")) cell.replaceChildren();
        }
    }

    function prepare(fresh) {
        all("table", fresh).forEach(labelCells);
        for (const box of all(".scrolls, pre[data-follow]", fresh)) box.tabIndex = 0;
    }

    // What makes a node the same as one of the page before.
    function keyOf(node) {
        if (!(node instanceof Element)) return node.nodeName;
        const own = ["id", "data-from", "data-schedd", "action", "href"].map(name => node.getAttribute(name)).find(Boolean);
        const row = node.matches("tr, .item") && (node.querySelector("a")?.getAttribute("href") ?? node.cells?.[0]?.textContent);
        return `${node.nodeName} ${own || row || node.classList[0]}`;
    }

    // Changes a node in place, so that its focus, scrolling, typed text and open state stay.
    function patch(old, fresh) {
        if (!(old instanceof Element)) {
            if (old.data !== fresh.data) old.data = fresh.data;
            return;
        }
        if (old.ariaBusy) return;
        for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
            const value = fresh.getAttribute(name);
            if (name === "open" || value === old.getAttribute(name)) continue;
            if (value === null) old.removeAttribute(name);
            else old.setAttribute(name, value);
        }
        if (old.dataset.from) return;
        const spare = new Map();
        for (const child of old.childNodes) {
            const key = keyOf(child);
            spare.get(key)?.push(child) ?? spare.set(key, [child]);
        }
        const pairs = [...fresh.childNodes].map(child => [spare.get(keyOf(child))?.shift(), child]);
        for (const child of [...spare.values()].flat()) child.remove();
        let next = old.firstChild;
        for (const [kept, child] of pairs) {
            // An element that is moved loses its state, so the space between elements gives way.
            while (kept instanceof Element && next && !(next instanceof Element)) {
                const space = next;
                next = next.nextSibling;
                space.remove();
            }
            if (kept && kept === next) next = next.nextSibling;
            else old.insertBefore(kept ?? child, next);
            if (kept) patch(kept, child);
        }
    }

    // Whatever grows or shrinks above it, what the reader looks at stays where it is on the screen.
    function keepingPlace(change) {
        const top = node => node.getBoundingClientRect().top;
        const focused = document.activeElement, below = document.querySelector(".app-navbar").offsetHeight;
        const marks = scrollY ? [focused, ...all("h2, h3, p, tr, dt, pre, figure", page)] : [];
        const seen = marks.map(node => [node, top(node)])
            .filter(([node, y]) => page.contains(node) && y >= below && y < innerHeight && !node.closest(".scrolls"));
        const scrolledUp = all("pre[data-follow]", page).filter(box => box.scrollTop + box.clientHeight < box.scrollHeight - 4);
        change();
        for (const box of all("pre[data-follow]", page)) if (!scrolledUp.includes(box)) box.scrollTop = box.scrollHeight;
        const [mark, y] = seen.find(([node]) => node.isConnected) ?? [];
        if (mark) scrollBy(0, top(mark) - y);
        if (focused !== document.activeElement) focused.focus({preventScroll: true});
    }

    const filled = new WeakSet();
    async function fillLogEnds() {
        for (const box of all("pre[data-from]", page).filter(box => !filled.has(box))) {
            const text = await get(box.dataset.from).then(reply => reply.ok ? reply.text() : null).catch(() => null);
            if (text !== null) filled.add(box);
            keepingPlace(() => { box.textContent = text ?? "The log cannot be read at present."; });
        }
    }

    let shownAt = new Date(), timer, latest = 0, isPaused = false;
    const intervalMs = () => 1000 * (Number(page.dataset.live) || REFRESH_S);

    async function fetchPage() {
        const reply = await get(location.pathname + location.search).catch(() => null);
        const text = await reply?.text().catch(() => "") ?? "";
        const fresh = new DOMParser().parseFromString(text, "text/html").querySelector(".crab");
        if (fresh && (reply.ok || page.querySelector("#trouble"))) return {fresh};
        if (fresh) return {why: `${fresh.querySelector("h1").textContent}.`};
        return {why: reply ? `Flower has answered with the status ${reply.status}.` : "Flower does not answer."};
    }

    async function refresh({mayAwait = true} = {}) {
        if (!page.matches("[data-live]") || document.hidden) return;
        const began = Date.now(), own = ++latest;
        const {fresh, why} = await fetchPage();
        if (own !== latest) return;
        isPaused = hasSelection(page);
        if (fresh && !isPaused) {
            prepare(fresh);
            keepingPlace(() => patch(page, fresh));
            shownAt = new Date();
            fillLogEnds();
            if (mayAwait) awaitRest();
        }
        const since = `This page is from ${shownAt.toISOString().slice(11, 19)} UTC.`;
        tell(why ? `The refresh has failed. ${why} ${since}` : isPaused ? `${PAUSED} ${since}` : "", Boolean(why));
        // A page that costs the server much is asked for less often.
        clearTimeout(timer);
        timer = setTimeout(refresh, Math.min(intervalMs() + 20 * (Date.now() - began), LONGEST_S * 1000));
    }

    // The server names an address that answers once it has what the page still lacks.
    let isAwaiting = false;
    async function awaitRest() {
        const path = page.querySelector("[data-await]")?.dataset.await;
        if (!path || isAwaiting) return;
        isAwaiting = true;
        await get(path).catch(() => null);
        isAwaiting = false;
        refresh({mayAwait: false});
    }

    function keepFresh() {
        prepare(page);
        for (const box of all("pre[data-follow]", page)) box.scrollTop = box.scrollHeight;
        fillLogEnds();
        awaitRest();
        timer = setTimeout(refresh, intervalMs());
        document.addEventListener("visibilitychange", () => refresh());
        document.addEventListener("selectionchange", () => {
            if (!isPaused || hasSelection(page)) return;
            isPaused = false;
            refresh();
        });
    }

    function guardButtons() {
        const dialogs = () => all(".buttons details[open]", page);
        document.addEventListener("click", event => {
            // The second click of a double click may land on the next page, and on another button.
            if (event.detail > 1 && event.target.closest("summary, form[method=post] button")) event.preventDefault();
            else for (const dialog of dialogs()) dialog.open = dialog.contains(event.target);
        });
        document.addEventListener("keydown", event => {
            for (const dialog of event.key === "Escape" ? dialogs() : []) {
                dialog.open = false;
                dialog.querySelector("summary").focus();
            }
        });
        document.addEventListener("keyup", event => {
            for (const dialog of event.key === "Tab" ? dialogs() : []) dialog.open = dialog.contains(event.target);
        });
        // No refresh touches a form that is on its way, so the server knows a second press for a repeat.
        page.addEventListener("submit", ({target}) => { if (target.method === "post") target.ariaBusy = "true"; });
        addEventListener("pageshow", event => { if (event.persisted) location.reload(); });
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
            labelCells(table[0]);
        });
        const task = new URLSearchParams(location.search).get("task");
        if (task) table.on("init.dt", () => table.DataTable().search(`task:${task}`).draw());
    }

    // Flower draws its table of workers anew each second.
    function keepPlaceAmongWorkers(table) {
        let focused = -1;
        const links = () => all("a", table.closest(".dataTables_scroll")[0] ?? table[0]);
        table.on("preDraw.dt", () => {
            const isPaused = hasSelection(table[0]);
            tell(isPaused ? PAUSED : "");
            focused = links().indexOf(document.activeElement);
            return !isPaused;
        });
        table.on("draw.dt", () => links()[focused]?.focus({preventScroll: true}));
    }

    // Flower's script scrolls back a little after each jump to an anchor, which can hide a table's rows.
    function stayAtAnchors() {
        const jump = () => page.querySelector(":target")?.scrollIntoView();
        $(() => {
            if (performance.getEntriesByType("navigation")[0]?.type === "navigate") jump();
            addEventListener("hashchange", jump);
        });
    }

    if (page) {
        stayAtAnchors();
        keepFresh();
        guardButtons();
    }
    if (document.getElementById("tasks-table")) tieRowsToTasks($("#tasks-table"));
    if (document.getElementById("workers-table")) keepPlaceAmongWorkers($("#workers-table"));
})();
