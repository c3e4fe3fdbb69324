// The front end of csslib.teach. The kernel owns the strokes: this displays its images, and sends the user's actions.

const MAX_HEIGHT = "max(360px, 68vh)"; // of the image
const REPLY_TIMEOUT = 3000; // milliseconds
const VIEW_DELAY = 120; // milliseconds without zooming or panning, before the kernel is told
const MIN_VISIBLE_SIZE = 32; // image pixels along the longer side, at the highest zoom
const ZOOM_STEP = 1.5;
const KEY_HELP =
  "Click the image, then: wheel or + − 0 to zoom · right-drag or Shift-drag to pan · 1-9 classes · E eraser · " +
  "[ ] brush size · Ctrl+Z undo · Ctrl+Shift+Z redo · ← → images";

// Children are nodes or strings, so a user's text is never parsed as HTML.
function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const createButton = (text, onclick, className = "") => createElement("button", { type: "button", onclick, className }, text);
const createRow = (...children) => createElement("div", { className: "row" }, ...children);

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function render({ model, el }) {
  let brush; // a class name, or null for the eraser
  let activeStroke = null; // the stroke under the pointer
  let pendingStrokes = []; // strokes that are not in the kernel's stroke layer yet
  let strokeLayer = null;
  let view = { stem: null, left: 0, top: 0, zoom: 1 }; // left and top are in image pixels
  let viewTimer;
  let panAnchor = null; // the image point that stays under the pointer
  let isDisconnected = false;
  const unacknowledged = new Map(); // by message id: whether REPLY_TIMEOUT has passed

  function sendAction(action, fields = {}) {
    const id = `${Math.random()}`;
    unacknowledged.set(id, false);
    setTimeout(() => unacknowledged.has(id) && unacknowledged.set(id, true) && updateStatus(), REPLY_TIMEOUT);
    try {
      model.send({ action, id, ...fields });
    } catch {
      disconnect(); // JupyterLab throws if the kernel has been restarted or shut down
    }
    return id;
  }

  function disconnect() {
    isDisconnected = true;
    updateStatus();
  }

  const classList = createElement("div", { className: "classes" });
  const nameInput = createElement("input", { type: "text", placeholder: "a new class", ariaLabel: "a new class", size: 14 });
  const addClass = () => {
    if (nameInput.value.trim()) sendAction("add_class", { name: nameInput.value });
    nameInput.value = "";
  };
  nameInput.addEventListener("keydown", (event) => event.key === "Enter" && !event.isComposing && addClass());
  const renameButton = createButton("Rename", () => {
    if (!nameInput.value.trim()) status.textContent = "Type the new name in the box first.";
    else sendAction("rename_class", { name: brush, new_name: nameInput.value });
    nameInput.value = "";
  });
  const deleteButton = createButton("Delete", () => {
    if (confirm(`Erase the strokes of "${brush}" on every image?`)) sendAction("delete_class", { name: brush });
  });
  const brushSize = createElement("input", { type: "range", min: 2, max: 80, value: 10 }); // in CSS pixels
  const eraserButton = createButton("Eraser", () => selectBrush(null));
  const undoButton = createButton("Undo", () => sendAction("undo"));
  const redoButton = createButton("Redo", () => sendAction("redo"));
  const opacity = createElement("input", { type: "range", min: 0, max: 100, value: 70, oninput: () => updateLayers() });
  const imageNames = createElement("datalist", { id: `csslib-images-${Math.random()}` });
  const imageInput = createElement("input", { type: "text", placeholder: "go to an image", ariaLabel: "go to an image", size: 14 });
  imageInput.setAttribute("list", imageNames.id);
  const showNamedImage = () => {
    if (imageInput.value) sendAction("show", { stem: imageInput.value });
    imageInput.value = "";
  };
  imageInput.onchange = showNamedImage;
  imageInput.addEventListener("keydown", (event) => event.key === "Enter" && !event.isComposing && showNamedImage());
  const exportButton = createButton("Export masks", () => sendAction("export_masks"));
  const saveButton = createButton("Save the model", () => sendAction("save"), "save");

  const image = createElement("img", { alt: "", draggable: false });
  const detail = createElement("img", { alt: "", className: "detail", draggable: false });
  const overlay = createElement("img", { alt: "", className: "overlay", draggable: false });
  const canvas = createElement("canvas");
  const cursor = createElement("div", { className: "ring" });
  const stage = createElement("div", { className: "stage", tabIndex: 0 }, image, detail, overlay, canvas, cursor);
  const thumbnails = createElement("div", { className: "thumbnails" });
  const title = createElement("span", { className: "title" });
  const status = createElement("div", { className: "status", role: "status" });
  const error = createElement("div", { className: "error", role: "alert" });
  const notice = createElement("div", { className: "notice", role: "alert" });
  const root = createElement(
    "div",
    { className: "csslib-teach" },
    classList,
    createRow(nameInput, createButton("Add", addClass), renameButton, deleteButton, eraserButton, undoButton, redoButton,
      saveButton, exportButton),
    createRow(createElement("label", {}, "Brush size", brushSize), createElement("label", {}, "Prediction opacity", opacity),
      createButton("Zoom in", () => zoomView(ZOOM_STEP)), createButton("Zoom out", () => zoomView(1 / ZOOM_STEP)),
      createButton("Fit", () => zoomView(0))),
    createElement("div", { className: "images" }, stage, thumbnails, notice),
    createRow(createButton("Previous", () => sendAction("navigate", { offset: -1 })),
      createButton("Next", () => sendAction("navigate", { offset: 1 })),
      createButton("Most uncertain", () => sendAction("show_most_uncertain")), imageInput, imageNames, title),
    createElement("div", { className: "help" }, KEY_HELP),
    error,
    status,
  );
  root.dataset.lmSuppressShortcuts = "true"; // otherwise JupyterLab treats typed letters as its own shortcuts
  el.append(root);

  function selectBrush(className) {
    const exists = className === null || model.get("classes").some(({ name }) => name === className);
    brush = exists ? className : undefined;
    renameButton.disabled = deleteButton.disabled = !brush;
    eraserButton.ariaPressed = brush === null;
    classList.replaceChildren(
      ...model.get("classes").map(({ name, color }) => {
        const button = createButton(name, () => {
          selectBrush(name);
          stage.focus({ preventScroll: true }); // this button is replaced, and would take the keys with it
        });
        button.prepend(createElement("span", { className: "swatch", style: `background: ${color}` }));
        button.ariaPressed = name === brush;
        return button;
      }),
    );
  }

  function updateImage() {
    const { stem, number, count, url, width, height } = model.get("image");
    title.textContent = stem === undefined ? "" : `${stem} (${number} of ${count})`;
    stage.style.visibility = url ? "" : "hidden";
    if (url) {
      image.src = url;
      Object.assign(stage.style, { aspectRatio: `${width} / ${height}`, width: `min(100%, ${MAX_HEIGHT} * ${width / height})` });
      const scale = 1280 / Math.max(width, height);
      [canvas.width, canvas.height] = [Math.ceil(width * scale), Math.ceil(height * scale)];
    }
    if (view.stem !== stem) view = { stem, left: 0, top: 0, zoom: 1 };
    updateLayers();
    updateThumbnails();
  }

  // Boxes are [top, left, height, width] in image pixels.
  function updateLayers() {
    const { stem, width, height } = model.get("image");
    const positionLayer = (element, box) => {
      const [x, y] = [(100 * view.zoom) / width, (100 * view.zoom) / height];
      const [top, left] = [`${(box[0] - view.top) * y}%`, `${(box[1] - view.left) * x}%`];
      Object.assign(element.style, { top, left, height: `${box[2] * y}%`, width: `${box[3] * x}%` });
    };
    positionLayer(image, [0, 0, height, width]);
    for (const [element, layer] of [[detail, model.get("detail")], [overlay, model.get("overlay")]]) {
      element.hidden = !layer.url || layer.stem !== stem;
      if (element.hidden) continue;
      if (element.getAttribute("src") !== layer.url) element.src = layer.url;
      positionLayer(element, layer.box);
    }
    overlay.style.opacity = opacity.value / 100;
    drawStrokes();
  }

  function moveView(left, top, zoom) {
    const { stem, width, height } = model.get("image");
    const [visibleWidth, visibleHeight] = [width / zoom, height / zoom];
    view = { stem, zoom, left: clamp(left, 0, width - visibleWidth), top: clamp(top, 0, height - visibleHeight) };
    updateLayers();
    const [y, x] = [Math.floor(view.top), Math.floor(view.left)];
    const [bottom, right] = [Math.min(height, Math.ceil(view.top + visibleHeight)), Math.min(width, Math.ceil(view.left + visibleWidth))];
    clearTimeout(viewTimer);
    viewTimer = setTimeout(() => sendAction("view", { stem, box: zoom > 1 ? [y, x, bottom - y, right - x] : null }), VIEW_DELAY);
  }

  // The point at these fractions of the stage's width and height stays where it is.
  function zoomView(factor, [x, y] = [0.5, 0.5]) {
    const { url, width, height } = model.get("image");
    if (!url) return;
    const zoom = clamp(view.zoom * factor, 1, Math.max(1, Math.max(width, height) / MIN_VISIBLE_SIZE));
    const shrinkage = 1 / view.zoom - 1 / zoom;
    moveView(view.left + x * width * shrinkage, view.top + y * height * shrinkage, zoom);
  }

  async function loadStrokes() {
    const strokes = model.get("strokes");
    const bitmap = createElement("img");
    if (strokes.url) await Object.assign(bitmap, { src: strokes.url }).decode();
    if (strokes !== model.get("strokes")) return;
    strokeLayer = strokes.url ? { stem: strokes.stem, box: strokes.box, bitmap } : null;
    pendingStrokes = pendingStrokes.slice(pendingStrokes.findIndex(({ id }) => id === strokes.last_id) + 1);
    drawStrokes();
    updateStatus();
  }

  function drawStrokes() {
    const context = canvas.getContext("2d");
    const { stem, width, height } = model.get("image");
    context.reset();
    context.scale((view.zoom * canvas.width) / width, (view.zoom * canvas.height) / height);
    context.translate(-view.left, -view.top);
    if (strokeLayer && strokeLayer.stem === stem) {
      const [top, left, boxHeight, boxWidth] = strokeLayer.box;
      context.drawImage(strokeLayer.bitmap, left, top, boxWidth, boxHeight);
    }
    context.lineCap = context.lineJoin = "round";
    for (const stroke of [...pendingStrokes, activeStroke].filter((stroke) => stroke && stroke.stem === stem)) {
      context.globalCompositeOperation = stroke.name === null ? "destination-out" : "source-over";
      context.strokeStyle = model.get("classes").find(({ name }) => name === stroke.name)?.color ?? "#000";
      context.lineWidth = stroke.width;
      context.beginPath();
      context.moveTo(stroke.points[0][0] - 0.01, stroke.points[0][1]); // so that a click draws a dot
      stroke.points.forEach(([x, y]) => context.lineTo(x, y));
      context.stroke();
    }
  }

  function updateThumbnails() {
    thumbnails.replaceChildren(
      ...model.get("thumbnails").map(({ stem, url, painted }) => {
        const button = createButton(`${painted ? "✎ " : ""}${stem}`, () => sendAction("show", { stem }));
        if (url) button.prepend(createElement("img", { src: url, alt: "" }));
        button.ariaPressed = stem === model.get("image").stem;
        return button;
      }),
    );
  }

  function describeConnection() {
    const count = pendingStrokes.length;
    const unsaved = count ? ` Your last ${count > 1 ? `${count} strokes are` : "stroke is"} not saved.` : "";
    if (isDisconnected) return `This widget has lost its kernel.${unsaved} Run its cell again: it loads every saved stroke.`;
    if (model.get("saving") || ![...unacknowledged.values()].includes(true)) return "";
    return `The kernel has not replied.${unsaved} If it is busy, wait. If it was restarted, run this cell again.`;
  }

  function updateStatus() {
    const waiting = model.get("saving") ? "Training. Your new strokes will be stored when it ends…" : "Storing your strokes…";
    status.textContent = isDisconnected ? "" : pendingStrokes.length ? waiting : model.get("status");
    error.textContent = model.get("error");
    error.hidden = !error.textContent;
    notice.textContent = describeConnection();
    notice.hidden = !notice.textContent;
    exportButton.disabled = saveButton.disabled = isDisconnected || model.get("saving");
    undoButton.disabled = saveButton.disabled || !model.get("can_undo");
    redoButton.disabled = saveButton.disabled || !model.get("can_redo");
  }

  // Moves the cursor. Returns the pointer's position in image pixels and in fractions of the stage, and the image
  // pixels per CSS pixel.
  function trackPointer(event) {
    const box = canvas.getBoundingClientRect();
    const { width, height } = model.get("image");
    const [x, y] = [event.clientX - box.left, event.clientY - box.top];
    const fractions = [x / box.width, y / box.height];
    Object.assign(cursor.style, { left: `${x}px`, top: `${y}px` });
    resizeCursor();
    const point = [view.left + (fractions[0] * width) / view.zoom, view.top + (fractions[1] * height) / view.zoom];
    return { point, fractions, scale: width / view.zoom / box.width };
  }

  function resizeCursor() {
    cursor.style.width = cursor.style.height = `${brushSize.value}px`;
  }

  function handleKey(event) {
    if (event.target.type === "text" || event.altKey) return;
    const key = event.key.toLowerCase();
    const scaleBrush = (factor) => {
      brushSize.value = (factor > 1 ? Math.ceil : Math.floor)(brushSize.value * factor);
      resizeCursor();
    };
    const withModifier = { z: () => (event.shiftKey ? sendAction("redo") : sendAction("undo")), y: () => sendAction("redo") };
    const plain = {
      ...Object.fromEntries(model.get("classes").map(({ name }, index) => [index + 1, () => selectBrush(name)])),
      e: () => selectBrush(null),
      "[": () => scaleBrush(0.8),
      "]": () => scaleBrush(1.25),
      "+": () => zoomView(ZOOM_STEP),
      "=": () => zoomView(ZOOM_STEP),
      "-": () => zoomView(1 / ZOOM_STEP),
      0: () => zoomView(0),
      ...(event.target === stage && {
        arrowleft: () => sendAction("navigate", { offset: -1 }),
        arrowright: () => sendAction("navigate", { offset: 1 }),
      }),
    };
    const action = (event.ctrlKey || event.metaKey ? withModifier : plain)[key];
    if (!action) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  }

  root.addEventListener("keydown", handleKey);
  canvas.oncontextmenu = (event) => {
    event.preventDefault();
    event.stopPropagation(); // or JupyterLab opens its own menu
  };
  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !stage.matches(":focus")) return; // the notebook scrolls
    event.preventDefault();
    zoomView(2 ** clamp(-event.deltaY / 200, -0.5, 0.5), trackPointer(event).fractions);
  }, { passive: false });
  canvas.onmousedown = (event) => {
    event.preventDefault(); // JupyterLab would focus the cell, and extend its selection on Shift
    event.stopPropagation();
  };
  canvas.onpointerdown = (event) => {
    if (!event.isPrimary || isDisconnected) return;
    stage.focus({ preventScroll: true });
    if (event.button || event.shiftKey) {
      canvas.setPointerCapture(event.pointerId);
      panAnchor = trackPointer(event).point;
      return;
    }
    if (brush === undefined) {
      status.textContent = "First choose a class, or name a new one.";
      return;
    }
    const { point, scale } = trackPointer(event);
    canvas.setPointerCapture(event.pointerId);
    activeStroke = { stem: model.get("image").stem, name: brush, width: brushSize.value * scale, points: [point] };
    drawStrokes();
  };
  canvas.onpointermove = (event) => {
    const { point } = trackPointer(event);
    if (panAnchor) moveView(view.left + panAnchor[0] - point[0], view.top + panAnchor[1] - point[1], view.zoom);
    if (!activeStroke || !event.isPrimary) return;
    activeStroke.points.push(point);
    drawStrokes();
  };
  canvas.onlostpointercapture = () => {
    panAnchor = null;
    if (!activeStroke) return;
    pendingStrokes.push({ ...activeStroke, id: sendAction("paint", activeStroke) });
    activeStroke = null;
    updateStatus();
  };

  model.on("msg:custom", ({ id, selected_class }) => {
    if (unacknowledged.delete(id) && selected_class) selectBrush(selected_class);
    updateStatus();
  });
  model.on("comm:close", disconnect);
  model.on("change:job_step", () => model.send({ action: "continue", step: model.get("job_step") }));
  const updaters = {
    classes: () => selectBrush(brush),
    image: updateImage,
    image_names: () => imageNames.replaceChildren(...model.get("image_names").map((value) => createElement("option", { value }))),
    detail: updateLayers,
    overlay: updateLayers,
    strokes: loadStrokes,
    thumbnails: updateThumbnails,
    ...Object.fromEntries(["status", "error", "saving", "can_undo", "can_redo"].map((trait) => [trait, updateStatus])),
  };
  for (const [trait, update] of Object.entries(updaters)) {
    model.on(`change:${trait}`, update);
    update();
  }
  sendAction("show");
}

export default { render };
